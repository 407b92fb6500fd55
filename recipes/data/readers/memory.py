"""Reads the rows of a table in memory, as passed to `recipes.train`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from recipes.core.errors import UserError
from recipes.data.readers.arrow import MAX_BATCH_ROWS, restore_cell, rows_from_batches
from recipes.data.readers.data_file import Records, number_rows


def read_table(table: Any) -> Records:
    """Return the numbered rows of a `Dataset`, an Arrow table, a pandas or Polars frame, or an iterable of dicts."""
    is_iterable = isinstance(table, Iterable) or hasattr(table, "__getitem__")
    if isinstance(table, Mapping | str | Path) or not is_iterable:
        raise UserError(
            f"dataset= takes a Dataset, a data frame or a list of dicts, not a {type(table).__name__}. "
            "Pick one split of a DatasetDict, and name a file with the override dataset.path=FILE."
        )
    return number_rows(_iterate_rows(table))


def _iterate_rows(table: Any) -> Iterator[Any]:
    """Return an iterator over a table's rows. Its library is told by its attributes, so that none need be imported."""
    if hasattr(table, "cache_files") and table.format["type"] != "custom":  # a `Dataset` without a transform
        selected = table.select_columns(table.format["columns"] or table.column_names)
        return rows_from_batches(selected.with_format("arrow").iter(MAX_BATCH_ROWS), table.features)
    if hasattr(table, "to_arrow"):  # Polars
        return rows_from_batches(table.to_arrow().to_batches(), {})
    if hasattr(table, "to_batches"):  # Arrow
        return rows_from_batches(table.to_batches(), {})
    if hasattr(table, "iterrows"):
        return _pandas_rows(table)
    return iter(table)


def _pandas_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    """Yield each row of a pandas data frame as a dict of plain Python values, with None for a missing value."""
    for start in range(0, len(frame), MAX_BATCH_ROWS):
        batch = frame.iloc[start : start + MAX_BATCH_ROWS]
        for row in batch.astype(object).where(batch.notna(), None).to_dict("records"):
            yield {name: _plain_cell(value) for name, value in row.items()}


def _plain_cell(value: Any) -> Any:
    """Return a data frame's cell without NumPy arrays, and without the null fields that Arrow adds to objects.

    A data frame that came from Arrow holds its lists as arrays, with those nulls inside them.
    """
    if hasattr(value, "tolist"):
        return restore_cell(_arrays_to_lists(value))
    return value


def _arrays_to_lists(value: Any) -> Any:
    """Return a value with every NumPy array in it, at any depth, turned into a list."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _arrays_to_lists(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_arrays_to_lists(item) for item in value]
    return value
