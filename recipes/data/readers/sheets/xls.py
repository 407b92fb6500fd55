"""Reads Excel's older .xls, with xlrd."""

from __future__ import annotations

import functools
import io
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any

from recipes.data.formats.cells import SheetError
from recipes.data.readers.sheets.number_formats import format_cell
from recipes.data.readers.sheets.sheet import Sheet, SheetRow


def xls_sheets(stream: IO[bytes]) -> list[Sheet]:
    """Load an .xls file into memory, and return its sheets."""
    import xlrd

    book = xlrd.open_workbook(file_contents=stream.read(), formatting_info=True, logfile=io.StringIO())
    return [
        Sheet(sheet.name, is_hidden=bool(sheet.visibility), read_rows=functools.partial(_read_rows, sheet))
        for sheet in book.sheets()
    ]


def _read_rows(sheet: Any) -> Iterator[SheetRow]:
    """Yield every row of an xlrd sheet."""
    merged_down: dict[int, dict[int, int]] = defaultdict(dict)
    for first_row, last_row, column, _ in sheet.merged_cells:  # `first_row` counts from 0, and `last_row` from 1
        merged_down[first_row][column] = last_row

    for index in range(sheet.nrows):
        cells = [_cell_text(cell, sheet.book) for cell in sheet.row(index)]
        is_hidden = index in sheet.rowinfo_map and bool(sheet.rowinfo_map[index].hidden)
        yield SheetRow(index + 1, cells, is_hidden, merged_down[index])


def _cell_text(cell: Any, book: Any) -> str:
    """Return the text that Excel shows for an xlrd cell, or a `SheetError` for a formula that failed."""
    import xlrd
    from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

    if cell.ctype == xlrd.XL_CELL_ERROR:
        return SheetError(xlrd.error_text_from_code[cell.value])

    number_format = book.format_map[book.xf_list[cell.xf_index].format_key].format_str
    if cell.ctype == xlrd.XL_CELL_DATE:
        epoch = MAC_EPOCH if book.datemode else WINDOWS_EPOCH
        is_duration = "[h" in (number_format or "").lower()
        return format_cell(from_excel(cell.value, epoch, is_duration), number_format)
    if cell.ctype == xlrd.XL_CELL_BOOLEAN:
        return format_cell(bool(cell.value), number_format)
    return format_cell(cell.value, number_format)
