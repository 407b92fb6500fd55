"""Excel's older .xls."""

from __future__ import annotations

import functools
import io
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any

from recipes.data.formats.cells import SheetError
from recipes.data.readers.sheets.number_formats import shown
from recipes.data.readers.sheets.sheet import Sheet, SheetRow


def xls_sheets(stream: IO[bytes]) -> list[Sheet]:
    import xlrd

    book = xlrd.open_workbook(file_contents=stream.read(), formatting_info=True, logfile=io.StringIO())
    return [Sheet(sheet.name, bool(sheet.visibility), functools.partial(_rows, sheet)) for sheet in book.sheets()]


def _rows(sheet: Any) -> Iterator[SheetRow]:
    merged_down: dict[int, dict[int, int]] = defaultdict(dict)
    for first_row, last_row, column, _ in sheet.merged_cells:  # the first counts from 0, and the last from 1
        merged_down[first_row][column] = last_row
    for at in range(sheet.nrows):
        is_hidden = at in sheet.rowinfo_map and bool(sheet.rowinfo_map[at].hidden)
        yield SheetRow(at + 1, [_text(cell, sheet.book) for cell in sheet.row(at)], is_hidden, merged_down[at])


def _text(cell: Any, book: Any) -> str:
    import xlrd
    from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

    if cell.ctype == xlrd.XL_CELL_ERROR:
        return SheetError(xlrd.error_text_from_code[cell.value])
    number_format = book.format_map[book.xf_list[cell.xf_index].format_key].format_str
    if cell.ctype == xlrd.XL_CELL_DATE:
        is_a_duration = "[h" in (number_format or "").lower()
        return shown(
            from_excel(cell.value, MAC_EPOCH if book.datemode else WINDOWS_EPOCH, is_a_duration), number_format
        )
    return shown(bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value, number_format)
