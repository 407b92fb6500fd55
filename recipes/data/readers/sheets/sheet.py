"""The form in which the reader of each kind of workbook hands over its sheets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple


class SheetRow(NamedTuple):
    """One row of a sheet, with each cell as the text that the sheet shows."""

    number: int  # from 1
    cells: list[str]
    is_hidden: bool  # by hand or by a filter
    merged_down: Mapping[int, int]  # for each column where a merged cell begins in this row, the cell's last row


class Sheet(NamedTuple):
    """One sheet of a workbook, whose rows are read on demand."""

    name: str
    is_hidden: bool
    read_rows: Callable[[], Iterable[SheetRow]]  # each call starts again from the first row
