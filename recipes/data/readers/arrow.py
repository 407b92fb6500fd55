"""Reads Parquet and Arrow files. `save_to_disk` and the hub's cache store their rows as Arrow too."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from recipes.core.errors import UserError, first_line
from recipes.data.readers.data_file import DataFile, Records, number_rows
from recipes.system.arrow_files import open_arrow, open_parquet

MAX_BATCH_ROWS = 256
_MAX_BATCH_BYTES = 1 << 22  # rows with images reach this limit before the limit on rows


def read_parquet(file: DataFile) -> Records:
    """Yield the numbered rows of a Parquet file, reading a small batch at a time."""
    with file.seekable() as stream, _reporting_damage(file, "Parquet"):
        table = open_parquet(stream)
        batch_size = MAX_BATCH_ROWS
        if table.num_row_groups:
            first_group = table.metadata.row_group(0)
            batch_size = _rows_per_batch(first_group.num_rows, first_group.total_byte_size)

        rows = rows_from_batches(table.iter_batches(batch_size), _dataset_features(table.schema_arrow))
        yield from number_rows(rows)


def read_arrow(file: DataFile) -> Records:
    """Yield the numbered rows of an Arrow file, in either the streaming or the random-access format."""
    is_stream = not file.head.startswith(b"ARROW1")
    open_file = file.binary if is_stream else file.seekable
    with open_file() as stream, _reporting_damage(file, "Arrow"):
        schema, batches = open_arrow(stream, is_stream=is_stream)
        yield from number_rows(rows_from_batches(batches, _dataset_features(schema)))


def rows_from_batches(batches: Iterable[Any], features: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield each row of some Arrow record batches as a dict, converting only a slice of a batch at a time.

    `features` maps a column's name to its type in the `datasets` library, where that is known.
    """
    for batch in batches:
        slice_size = _rows_per_batch(len(batch), batch.nbytes)
        for start in range(0, len(batch), slice_size):
            for row in batch.slice(start, slice_size).to_pylist(maps_as_pydicts="lossy"):
                yield {name: restore_cell(value, features.get(name)) for name, value in row.items()}


def restore_cell(value: Any, feature: Any = None) -> Any:
    """Return a cell as it was before Arrow stored it. `feature` is the cell's type in the `datasets` library.

    Arrow gives every object in a column the keys of all the others, so one tool's call would get every other tool's
    arguments as nulls. These nulls are dropped. `datasets` stores a class's name as a number, and objects of mixed
    kinds as JSON text. Both are decoded.
    """
    if isinstance(value, dict):
        if not isinstance(feature, dict):
            feature = {}
        return {key: restore_cell(item, feature.get(key)) for key, item in value.items() if item is not None}

    if isinstance(value, list):
        item_feature = getattr(feature, "feature", None)
        if value and isinstance(value[0], int | float) and type(item_feature).__name__ != "ClassLabel":
            return value  # plain numbers, such as token ids, have nothing to restore
        return [restore_cell(item, item_feature) for item in value]

    feature_type = type(feature).__name__
    if feature_type == "ClassLabel" and value is not None:
        if value >= 0:
            return feature.names[value]
        return None  # `datasets` marks an unlabelled row with -1
    if feature_type == "Json" and isinstance(value, str):
        return json.loads(value)
    return value


def _rows_per_batch(row_count: int, byte_count: int) -> int:
    """Return how many rows to handle at once, given that `row_count` rows take `byte_count` bytes."""
    rows_that_fit = row_count * _MAX_BATCH_BYTES // max(1, byte_count)
    return max(1, min(MAX_BATCH_ROWS, rows_that_fit))


def _dataset_features(schema: Any) -> Mapping[str, Any]:
    """Return the `datasets` type of each column of an Arrow schema, or {} if `datasets` cannot describe the schema."""
    from datasets import Features

    try:
        return Features.from_arrow_schema(schema)
    except (ValueError, TypeError):  # a type that `datasets` lacks, so `datasets` did not write this file
        return {}


@contextmanager
def _reporting_damage(file: DataFile, format_name: str) -> Iterator[None]:
    """Turn an error from pyarrow into a `UserError` that names the damaged file."""
    import pyarrow

    try:
        yield
    except pyarrow.ArrowException as error:
        raise UserError(f"{file} is not valid {format_name}: {first_line(error)} Copy or write it again.") from None
