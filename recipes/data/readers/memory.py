"""The rows of a table that was handed to `recipes.train`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from recipes.core.errors import UserError
from recipes.data.readers.arrow import ROWS_AT_ONCE, arrow_rows, as_written, numbered
from recipes.data.readers.data_file import Records


def read_table(table: Any) -> Records:
    """A `Dataset`, an Arrow table, a pandas or Polars data frame, or any iterable of dicts."""
    if isinstance(table, Mapping | str | Path) or not (isinstance(table, Iterable) or hasattr(table, "__getitem__")):
        raise UserError(
            f"dataset= takes a Dataset, a data frame or a list of dicts, not a {type(table).__name__}. "
            "Pick one split of a DatasetDict, and name a file with the override dataset.path=FILE."
        )
    return numbered(_rows(table))


def _rows(table: Any) -> Iterator[Any]:
    if hasattr(table, "cache_files") and table.format["type"] != "custom":
        stored = table.select_columns(table.format["columns"] or table.column_names)
        return arrow_rows(stored.with_format("arrow").iter(ROWS_AT_ONCE), table.features)
    if hasattr(table, "to_arrow") or hasattr(table, "to_batches"):
        return arrow_rows((table.to_arrow() if hasattr(table, "to_arrow") else table).to_batches(), {})
    if hasattr(table, "iterrows"):
        parts = (table.iloc[start : start + ROWS_AT_ONCE] for start in range(0, len(table), ROWS_AT_ONCE))
        rows = (row for part in parts for row in part.astype(object).where(part.notna(), None).to_dict("records"))
        return ({name: _from_frame(value) for name, value in row.items()} for row in rows)
    return iter(table)


def _from_frame(value: Any) -> Any:
    """A data frame that came from Arrow holds its lists as arrays, and Arrow's nulls inside them."""
    return as_written(_with_lists(value)) if hasattr(value, "tolist") else value


def _with_lists(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return list(map(_with_lists, value)) if isinstance(value, list) else value
