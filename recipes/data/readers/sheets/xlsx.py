"""Reads Excel's .xlsx and .xlsm, which openpyxl streams row by row."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any
from xml.parsers import expat

from recipes.data.formats.cells import SheetError, Uncomputed
from recipes.data.readers.sheets.number_formats import format_cell
from recipes.data.readers.sheets.sheet import Sheet, SheetRow

_EAST_ASIAN_DATE_FORMATS = {*range(27, 37), *range(50, 59)}  # ids of built-in formats that openpyxl takes for numbers


def xlsx_sheets(stream: IO[bytes]) -> list[Sheet]:
    """Return the sheets of an .xlsx file. A formula's cell gives the value that Excel last stored for it."""
    import openpyxl

    book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
    return [
        Sheet(sheet.title, is_hidden=sheet.sheet_state != "visible", read_rows=_SheetReader(sheet).read_rows)
        for sheet in book.worksheets
    ]


class _SheetReader:
    """Reads one openpyxl worksheet as often as it is asked to, but parses the worksheet's layout only once."""

    def __init__(self, sheet: Any) -> None:
        self._sheet = sheet

    @functools.cached_property
    def _layout(self) -> _SheetLayout:
        return _SheetLayout(self._sheet)

    def read_rows(self) -> Iterator[SheetRow]:
        """Yield every row of the worksheet, with `Uncomputed` in place of each formula that has no stored value."""
        layout = self._layout
        self._sheet.reset_dimensions()  # some programs store a size that is too small, and the rest would be lost
        for number, row in enumerate(self._sheet.iter_rows(), 1):
            cells = [_cell_text(cell) for cell in row]
            for column in layout.uncomputed_columns.get(number, ()):
                cells[column] = Uncomputed("=")
            yield SheetRow(number, cells, number in layout.hidden_rows, layout.merged_down.get(number, {}))


def _cell_text(cell: Any) -> str:
    """Return the text that Excel shows for an openpyxl cell, or a `SheetError` for a formula that failed."""
    from openpyxl.utils.datetime import from_excel
    from openpyxl.utils.escape import unescape

    if cell.data_type == "e" and cell.value:
        return SheetError(cell.value)
    if isinstance(cell.value, str):
        return format_cell(unescape(cell.value), cell.number_format)
    if type(cell.value) in (int, float) and cell.style_array.numFmtId in _EAST_ASIAN_DATE_FORMATS:
        workbook = cell.parent.parent
        return format_cell(from_excel(cell.value, workbook.epoch), "General")
    return format_cell(cell.value, cell.number_format)


class _SheetLayout:
    """What openpyxl skips while it streams values: hidden rows, merged cells, and formulas that have no value.

    These are read from the worksheet's XML, where a <row> holds cells <c>, each with a formula <f> or a value <v> or
    both. Rows count from 1, and columns from 0.
    """

    def __init__(self, sheet: Any) -> None:
        """Parse the XML of an openpyxl worksheet."""
        self.hidden_rows: set[int] = set()
        self.merged_down: dict[int, dict[int, int]] = defaultdict(dict)  # by first row and column, the last row
        self.uncomputed_columns: dict[int, list[int]] = defaultdict(list)  # by row

        # Where the parser is.
        self._row_number = 0
        self._cells_in_row = 0
        self._cell_attributes: dict[str, str] = {}
        self._formula_lacks_value = False
        self._is_in_value = False

        parser = expat.ParserCreate()
        parser.StartElementHandler = self._on_start_tag
        parser.CharacterDataHandler = self._on_text
        parser.EndElementHandler = self._on_end_tag
        with sheet._get_source() as source:
            parser.ParseFile(source)

    def _on_start_tag(self, tag: str, attributes: dict[str, str]) -> None:
        """Track the current row, cell and formula in a worksheet's XML, and record hidden rows and merged cells."""
        name = tag.rpartition(":")[2]
        self._is_in_value = name == "v"
        if name == "c":
            self._cell_attributes = attributes
            self._cells_in_row += 1
        elif name == "f":
            # Only a numeric cell needs a value. A formula's result may well be an empty text.
            self._formula_lacks_value = self._cell_attributes.get("t", "n") == "n"
        elif name == "row":
            self._row_number = int(attributes.get("r", self._row_number + 1))
            self._cell_attributes = {}
            self._cells_in_row = 0
            if attributes.get("hidden") in ("1", "true"):
                self.hidden_rows.add(self._row_number)
        elif name == "mergeCell":
            first_column, first_row, _, last_row = _range_boundaries(attributes["ref"])
            self.merged_down[first_row][first_column - 1] = last_row

    def _on_text(self, text: str) -> None:
        """Note that the current cell's formula has a stored value, if this text is inside the cell's <v> element."""
        if self._is_in_value and text.strip():
            self._formula_lacks_value = False

    def _on_end_tag(self, tag: str) -> None:
        """At the end of a cell <c>, record its column if it had a formula but no stored value."""
        if not self._formula_lacks_value or tag.rpartition(":")[2] != "c":
            return
        if "r" in self._cell_attributes:  # the cell's reference, such as B4, is optional
            column, _, _, _ = _range_boundaries(self._cell_attributes["r"])
        else:
            column = self._cells_in_row
        self.uncomputed_columns[self._row_number].append(column - 1)
        self._formula_lacks_value = False


def _range_boundaries(reference: str) -> tuple[int, int, int, int]:
    """Return the first column, first row, last column and last row, all from 1, of a reference such as `B2:B3`."""
    from openpyxl.utils import range_boundaries

    return range_boundaries(reference)
