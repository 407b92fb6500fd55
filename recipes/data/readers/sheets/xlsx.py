"""Excel's .xlsx and .xlsm, which openpyxl streams row by row."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import IO, Any
from xml.parsers import expat

from recipes.data.formats.cells import SheetError, Uncomputed
from recipes.data.readers.sheets.number_formats import shown
from recipes.data.readers.sheets.sheet import Sheet, SheetRow

_EAST_ASIAN_DATES = {*range(27, 37), *range(50, 59)}  # built-in formats, which openpyxl takes for numbers


def xlsx_sheets(stream: IO[bytes]) -> list[Sheet]:
    import openpyxl

    book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
    return [Sheet(sheet.title, sheet.sheet_state != "visible", _row_reader(sheet)) for sheet in book.worksheets]


def _row_reader(sheet: Any) -> Callable[[], Iterator[SheetRow]]:
    layout = functools.cache(lambda: _Layout(sheet))
    return lambda: _rows(sheet, layout())


def _rows(sheet: Any, layout: _Layout) -> Iterator[SheetRow]:
    sheet.reset_dimensions()  # some programs store a size that is too small, and the rest would be lost
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = list(map(_text, row))
        for column in layout.uncomputed.get(number, ()):
            cells[column] = Uncomputed("=")
        yield SheetRow(number, cells, number in layout.hidden, layout.merged_down.get(number, {}))


def _text(cell: Any) -> str:
    from openpyxl.utils.datetime import from_excel
    from openpyxl.utils.escape import unescape

    if cell.data_type == "e" and cell.value:
        return SheetError(cell.value)
    if isinstance(cell.value, str):
        return shown(unescape(cell.value), cell.number_format)
    if type(cell.value) in (int, float) and cell.style_array.numFmtId in _EAST_ASIAN_DATES:
        return shown(from_excel(cell.value, cell.parent.parent.epoch), "General")
    return shown(cell.value, cell.number_format)


class _Layout:
    """What openpyxl passes over while it streams values: hidden rows, merged cells, and formulas that have no value."""

    def __init__(self, sheet: Any) -> None:
        self.hidden: set[int] = set()
        self.merged_down: dict[int, dict[int, int]] = defaultdict(dict)
        self.uncomputed: dict[int, list[int]] = defaultdict(list)  # by row, their columns
        self._row, self._cell, self._cells_in_row = 0, dict[str, str](), 0
        self._awaits_value = self._is_in_value = False
        parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._characters
        with sheet._get_source() as source:
            parser.ParseFile(source)

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        name = tag.rpartition(":")[2]
        self._is_in_value = name == "v"
        if name == "c":
            self._cell, self._cells_in_row = attributes, self._cells_in_row + 1
        elif name == "f":
            self._awaits_value = self._cell.get("t", "n") == "n"  # a formula's text may well be empty
        elif name == "row":
            self._row, self._cell, self._cells_in_row = int(attributes.get("r", self._row + 1)), {}, 0
            if attributes.get("hidden") in ("1", "true"):
                self.hidden.add(self._row)
        elif name == "mergeCell":
            column, first_row, _, last_row = _bounds(attributes["ref"])
            self.merged_down[first_row][column - 1] = last_row

    def _characters(self, text: str) -> None:
        if self._is_in_value and text.strip():
            self._awaits_value = False

    def _end(self, tag: str) -> None:
        if self._awaits_value and tag.rpartition(":")[2] == "c":
            column = _bounds(self._cell["r"])[0] if "r" in self._cell else self._cells_in_row
            self.uncomputed[self._row].append(column - 1)
            self._awaits_value = False


def _bounds(reference: str) -> tuple[int, int, int, int]:
    from openpyxl.utils import range_boundaries

    return range_boundaries(reference)
