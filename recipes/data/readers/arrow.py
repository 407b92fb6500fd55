"""Parquet and Arrow, which is also what `save_to_disk` and the hub's cache hold."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from recipes.core.errors import UserError, first_line
from recipes.data.readers.data_file import DataFile, Records
from recipes.system.arrow_files import open_arrow, open_parquet

ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 1 << 22  # which rows with images reach sooner


def read_parquet(file: DataFile) -> Records:
    with file.seekable() as stream, _explaining_damage(file, "Parquet"):
        table = open_parquet(stream)
        first = table.metadata.row_group(0) if table.num_row_groups else None
        count = _rows_at_once(first.num_rows, first.total_byte_size) if first else ROWS_AT_ONCE
        yield from numbered(arrow_rows(table.iter_batches(count), _features(table.schema_arrow)))


def read_arrow(file: DataFile) -> Records:
    is_stream = not file.head.startswith(b"ARROW1")
    with file.binary() if is_stream else file.seekable() as stream, _explaining_damage(file, "Arrow"):
        schema, batches = open_arrow(stream, is_stream=is_stream)
        yield from numbered(arrow_rows(batches, _features(schema)))


def numbered(rows: Iterable[Any]) -> Records:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def arrow_rows(batches: Iterable[Any], features: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for start in range(0, len(batch), count := _rows_at_once(len(batch), batch.nbytes)):
            for row in batch.slice(start, count).to_pylist(maps_as_pydicts="lossy"):
                yield {name: as_written(value, features.get(name)) for name, value in row.items()}


def as_written(value: Any, feature: Any = None) -> Any:
    """A cell as it was before Arrow stored it.

    Arrow gives all objects in a column the keys of each, so one tool's call would get every other tool's arguments
    as nulls. `datasets` stores a class's name as a number, and objects of mixed kinds as JSON.
    """
    if isinstance(value, dict):
        fields = feature if isinstance(feature, dict) else {}
        return {key: as_written(item, fields.get(key)) for key, item in value.items() if item is not None}
    kind = type(feature).__name__
    if isinstance(value, list):
        inner = getattr(feature, "feature", None)
        is_plain = value and isinstance(value[0], int | float) and type(inner).__name__ != "ClassLabel"
        return value if is_plain else [as_written(item, inner) for item in value]
    if kind == "ClassLabel" and value is not None:
        return feature.names[value] if value >= 0 else None
    return json.loads(value) if kind == "Json" and isinstance(value, str) else value


def _rows_at_once(rows: int, size: int) -> int:
    return max(1, min(ROWS_AT_ONCE, rows * _BYTES_AT_ONCE // max(1, size)))


def _features(schema: Any) -> Mapping[str, Any]:
    from datasets import Features

    try:
        return Features.from_arrow_schema(schema)
    except (ValueError, TypeError):  # a type that `datasets` lacks, so it did not write this file
        return {}


@contextmanager
def _explaining_damage(file: DataFile, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except pyarrow.ArrowException as error:
        raise UserError(f"{file} is not valid {kind}: {first_line(error)} Copy or write it again.") from None
