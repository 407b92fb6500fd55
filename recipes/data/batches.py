"""Reads a source's rows into batches that can be sent to a worker, and takes a digest of the source's content.

On the way, each row is checked against the size limits, looked up in `dataset.corrections`, and passed through the
plugins' `transform_row`.
"""

from __future__ import annotations

import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import xxhash

from recipes.core.config import DatasetConfig
from recipes.core.errors import USER_CODE_FAILURES, UserError, described, first_line
from recipes.core.plugin import Plugin
from recipes.data.cache import cache_root, explaining_disk_errors
from recipes.data.corrections import Correction, Corrections
from recipes.data.examples import BrokenRow, UselessRow
from recipes.data.formats.columns import FIELDS
from recipes.data.formats.detection import expected_columns
from recipes.data.limits import check_limits
from recipes.data.readers.source import Source
from recipes.distributed.watchdog import pulse
from recipes.run_folder.durable import blocks_of
from recipes.run_folder.identity import digest_of
from recipes.terminal.progress import report_progress

# A batch ends when it reaches any of these. An image takes far longer to prepare than the length of its path suggests.
_BATCH_ROWS = 500
_BATCH_CHARACTERS = 1_000_000
_BATCH_ROWS_WITH_IMAGES = 16
_IMAGE_COLUMNS = {*FIELDS["images"], "file_name"}


class BatchRow(NamedTuple):
    """A row on its way to a worker."""

    origin: str  # its place in its file
    values: dict[str, Any] | Exception  # or else the error that reading it gave
    file: str
    correction: Correction | None


Batch = list[BatchRow]


@dataclass(frozen=True)
class SourceContent:
    """A source's rows in a form that can be read more than once, and a digest that changes when the rows do."""

    source: Source
    digest: str
    batches: Callable[[], Iterable[bytes]]  # each call starts again at the first pickled batch
    share_read: Callable[[], float | None]  # how far the current pass has come, for the progress display


@contextmanager
def open_content(
    source: Source, plugins: Mapping[str, Plugin], corrections: Corrections | None = None
) -> Iterator[SourceContent]:
    """Yield the source's content. The digest is of the files' bytes where those decide the rows, else of the rows.

    A table in memory has no bytes, a plugin may read anything, and under `max_rows` the rest of a file may be vast.
    Corrections must meet the rows each time, to be counted. In those cases the rows are read once, digested, and kept
    in a temporary file until the context ends.
    """
    plugins = _plugins_that_transform_rows(plugins)
    if not source.config.corrections:  # as for the held-out source
        corrections = None
    if not plugins and corrections is None and source.table is None and not source.config.max_rows:
        yield SourceContent(
            source,
            _digest_of_files(source),
            batches=lambda: map(_pickle_batch, read_batches(source, {})),
            share_read=lambda: source.share_read,
        )
        return

    with explaining_disk_errors():
        spool = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
    with spool:
        with explaining_disk_errors():
            batches = map(_pickle_batch, read_batches(source, plugins, corrections))
            rows_digest = _write_spool(batches, spool, source)
            size = spool.tell()
        yield SourceContent(
            source,
            digest_of([rows_digest, source.remarks]),
            batches=lambda: _read_spool(spool, size),
            share_read=lambda: spool.tell() / size,
        )


def read_batches(
    source: Source, plugins: Mapping[str, Plugin], corrections: Corrections | None = None
) -> Iterator[Batch]:
    """Yield the source's rows in batches, after checking their size and passing them through the plugins.

    The plugins run here, in one process and in file order, so they may keep state.
    """
    batch: Batch = []
    characters = 0
    seen_columns: dict[Any, None] = {}
    for origin, values in source.rows():
        correction = None
        if not isinstance(values, Exception):
            try:
                characters += check_limits(values)
                if not _IMAGE_COLUMNS.isdisjoint(values):
                    characters += _BATCH_CHARACTERS // _BATCH_ROWS_WITH_IMAGES
                if corrections:
                    correction = corrections.correction_for(values)
                values = _apply_plugins(values, plugins)
            except (BrokenRow, UselessRow) as error:
                values = error
        batch.append(BatchRow(origin, values, source.current_file, correction))

        if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
            yield _fill_missing_columns(batch, seen_columns, source.config)
            batch = []
            characters = 0
    if batch:
        yield _fill_missing_columns(batch, seen_columns, source.config)


def _plugins_that_transform_rows(plugins: Mapping[str, Plugin]) -> dict[str, Plugin]:
    """Return the plugins that override `transform_row`."""
    return {
        name: plugin
        for name, plugin in plugins.items()
        if getattr(plugin.transform_row, "__func__", None) is not Plugin.transform_row
    }


def _apply_plugins(values: dict[str, Any], plugins: Mapping[str, Plugin]) -> dict[str, Any]:
    """Return the row after each plugin's `transform_row`. Raise `UselessRow` if a plugin drops the row."""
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
        values = dict(changed)  # a copy, as the plugin may reuse its dictionary for the next row
        check_limits(values)
    return values


def _fill_missing_columns(batch: Batch, seen_columns: dict[Any, None], config: DatasetConfig) -> Batch:
    """Return the batch with an empty cell for each expected column that a row lacks.

    `seen_columns` holds the columns of all batches so far, in order. This batch's columns are added to it.
    """
    column_lists = dict.fromkeys(tuple(row.values) for row in batch if isinstance(row.values, dict))
    seen_columns.update(dict.fromkeys(itertools.chain.from_iterable(column_lists)))
    blanks = dict.fromkeys(expected_columns(seen_columns, config))
    if all(blanks.keys() <= set(columns) for columns in column_lists):
        return batch

    filled: Batch = []
    for row in batch:
        if isinstance(row.values, dict):
            row = row._replace(values=blanks | row.values)
        filled.append(row)
    return filled


def _pickle_batch(batch: Batch) -> bytes:
    """Pickle the batch, and refuse one with a value that cannot be pickled, such as an open file."""
    try:
        return pickle.dumps(batch)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        first_origin = batch[0].origin
        raise UserError(
            f"a row from {first_origin} on holds something that is not data: {first_line(error)}. Take it out."
        ) from error


def _write_spool(batches: Iterable[bytes], spool: IO[bytes], source: Source) -> str:
    """Write the batches to the temporary file `spool`, showing progress, and return their digest."""
    digest = xxhash.xxh3_128()
    for batch in batches:
        pickle.dump(batch, spool)
        digest.update(batch)
        report_progress(f"reading {source}", source.share_read)
        pulse()
    return digest.hexdigest()


def _read_spool(spool: IO[bytes], size: int) -> Iterator[bytes]:
    """Yield the batches that `_write_spool` wrote, from the first. `size` is the file's length in bytes."""
    spool.seek(0)
    while spool.tell() < size:
        yield pickle.load(spool)


def _digest_of_files(source: Source) -> str:
    """Return a digest of the names, sizes and bytes of the source's files.

    The names count because a name can decide how a file is read, and because messages quote it.
    """
    digest = xxhash.xxh3_128()
    for path in source.files:
        try:
            digest.update(ascii((str(path), path.stat().st_size)).encode())
            for block in blocks_of(path):
                digest.update(block)
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}. Check the file and its permissions.") from None
    return digest.hexdigest()
