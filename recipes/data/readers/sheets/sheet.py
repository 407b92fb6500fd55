"""What each kind of workbook gives of a sheet."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple


class SheetRow(NamedTuple):
    number: int  # from 1
    cells: list[str]
    is_hidden: bool  # by hand or by a filter
    merged_down: Mapping[int, int]  # by column, the last row of a merged cell that begins here


class Sheet(NamedTuple):
    name: str
    is_hidden: bool
    rows: Callable[[], Iterable[SheetRow]]  # gives them anew each time
