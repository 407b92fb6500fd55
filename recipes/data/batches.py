"""A source's rows, checked against the limits and changed by the plugins, in batches that can go to a worker."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.core.errors import USER_CODE_FAILURES, UserError, described, first_line
from recipes.core.plugin import Plugin
from recipes.data.examples import BrokenRow, UselessRow
from recipes.data.formats.columns import FIELDS
from recipes.data.formats.detection import expected_columns
from recipes.data.limits import check_limits
from recipes.data.readers.source import Source

_ROWS, _CHARACTERS = 500, 1_000_000  # a batch ends at either
_IMAGE_COLUMNS, _ROWS_WITH_IMAGES = {*FIELDS["images"], "file_name"}, 16  # each takes far longer than its path says
# A row's origin, its values or why it has none, and its file.
Batch = list[tuple[str, dict[str, Any] | Exception, str]]


def row_plugins(plugins: Mapping[str, Plugin]) -> dict[str, Plugin]:
    """Those that have a `transform_row` of their own."""
    return {
        name: plugin
        for name, plugin in plugins.items()
        if getattr(plugin.transform_row, "__func__", None) is not Plugin.transform_row
    }


def pickled_batches(source: Source, plugins: Mapping[str, Plugin]) -> Iterator[bytes]:
    """Plugins run here, in one process and in file order, so they may keep state."""
    batch: Batch = []
    size, columns = 0, dict[Any, None]()
    for origin, values in source.rows():
        if not isinstance(values, Exception):
            try:
                size += check_limits(values)
                if not _IMAGE_COLUMNS.isdisjoint(values):
                    size += _CHARACTERS // _ROWS_WITH_IMAGES
                values = _transformed(values, plugins)
            except (BrokenRow, UselessRow) as error:
                values = error
        batch.append((origin, values, source.current_file))
        if len(batch) == _ROWS or size > _CHARACTERS:
            yield _pickled(_with_blanks(batch, columns, source.config))
            batch, size = [], 0
    if batch:
        yield _pickled(_with_blanks(batch, columns, source.config))


def _with_blanks(batch: Batch, columns: dict[Any, None], config: DatasetConfig) -> Batch:
    """Give each row the expected columns that it lacks, as empty cells. `columns` gathers all that were met so far."""
    shapes = dict.fromkeys(tuple(values) for _, values, _ in batch if isinstance(values, dict))
    columns |= dict.fromkeys(itertools.chain(*shapes))
    blanks = dict.fromkeys(expected_columns(columns, config))
    if all(blanks.keys() <= set(names) for names in shapes):
        return batch
    return [(origin, blanks | values if isinstance(values, dict) else values, file) for origin, values, file in batch]


def _transformed(values: dict[str, Any], plugins: Mapping[str, Plugin]) -> dict[str, Any]:
    for name, plugin in plugins.items():
        hook = f"{type(plugin).__name__}.transform_row"
        try:
            changed = plugin.transform_row(values)
        except USER_CODE_FAILURES as error:
            raise BrokenRow(f"{hook} failed on it with {described(error)}") from error
        if changed is None:
            raise UselessRow(f"left out by the plugin {name}")
        if not isinstance(changed, dict):
            raise BrokenRow(f"{hook} returned a {type(changed).__name__}. Return the row, or None to drop it.")
        values = dict(changed)  # the plugin may use its own again
        check_limits(values)
    return values


def _pickled(batch: Batch) -> bytes:
    try:
        return pickle.dumps(batch)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UserError(
            f"a row from {batch[0][0]} on holds something that is not data: {first_line(error)}. Take it out."
        ) from error
