"""Tells a row's format from its columns."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.core.errors import did_you_mean
from recipes.core.rows import RowKind
from recipes.data.examples import BrokenRow
from recipes.data.formats.columns import FIELDS, Column, field_of, match_columns, plain_name
from recipes.data.formats.definitions import FORMATS, Format

_BY_NAME = {name: shape for shape in FORMATS for name in (shape.name, *shape.known_as.values())}


class HeadedRow(dict[str, Any]):
    """A row whose names come from a line that was taken for a header, and may be none."""


@dataclass(frozen=True)
class Reading:
    """A format, matched to the columns of some rows."""

    format: Format
    columns: Mapping[str, Column]

    @functools.cached_property
    def name(self) -> str:
        """The name that people know these columns by."""
        needed = {plain_name(self.columns[field].name) for field in self.format.needs}
        known = (
            name for columns, name in self.format.known_as.items() if set(plain_name(columns).split("+")) <= needed
        )
        return next(known, self.format.name)


def check_format(config: DatasetConfig) -> Iterator[str]:
    if config.format != "auto" and config.format not in _BY_NAME:
        hint = did_you_mean(config.format, _BY_NAME)
        yield f"dataset.format={config.format} is not a format.{hint} The formats are {', '.join(_BY_NAME)}."
    for name in config.columns:
        if field_of(name) is None:
            yield (
                f"dataset.columns.{name} is not a field.{did_you_mean(name, FIELDS)} "
                f"Write dataset.columns.FIELD=YOUR_COLUMN, with one of {', '.join(FIELDS)}."
            )


def detect(names: Iterable[Any], config: DatasetConfig, rows: RowKind | None = None) -> Reading | None:
    """How to read rows with these columns. Some fit both a pair and an example; the recipe's kind settles that."""
    found = match_columns(names, config.columns)
    mapped = set(map(field_of, config.columns))
    fitting = [shape for shape in _candidates(config) if set(shape.needs) <= set(found)]
    fitting.sort(key=lambda shape: (mapped.isdisjoint(shape.needs), not (rows and rows.prefers(shape, found))))
    return Reading(fitting[0], found) if fitting else None


def is_known_shape(names: Iterable[Any], config: DatasetConfig) -> bool:
    try:
        return detect(names, config) is not None
    except BrokenRow:
        return False


def unknown_shape(row: Mapping[Any, Any], config: DatasetConfig, rows: RowKind) -> BrokenRow:
    wanted = [_BY_NAME[name] for name in (rows.formats if config.format == "auto" else [config.format])]
    fields = rows.fields if config.format == "auto" else wanted[0].needs
    names = [" ".join(str(name).split())[:40] for name in row]
    message = (
        f"its columns are {', '.join(names[:20]) or 'none'}{', ...' * (len(names) > 20)}, but a row needs "
        f"{', or '.join(' and '.join(shape.needs) for shape in wanted)}. Mend the row, or say which column is which: "
        f"'dataset.columns={{{','.join(f'{field}:YOURS' for field in fields)}}}'"
    )
    if isinstance(row, HeadedRow):
        header = [*fields, *(f"unused{number}" for number in range(1, 9))][: len(row)] if len(row) > 1 else ["text"]
        message += (
            "\nIf those are a title, name the header's line, as in dataset.header=3. "
            f"If they are a row of data, name the columns in order: 'dataset.header=[{','.join(header)}]'"
        )
    return BrokenRow(message)


def _candidates(config: DatasetConfig) -> tuple[Format, ...]:
    return FORMATS if config.format == "auto" else (_BY_NAME[config.format],)
