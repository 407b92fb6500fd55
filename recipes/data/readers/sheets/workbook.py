"""Opens a workbook, and reads the sheet that has the rows."""

from __future__ import annotations

import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO

from recipes.core.errors import UserError, did_you_mean, first_line
from recipes.data.readers.data_file import DataFile, Records
from recipes.data.readers.sheets.ods import ods_sheets
from recipes.data.readers.sheets.sheet import Sheet
from recipes.data.readers.sheets.xls import xls_sheets
from recipes.data.readers.sheets.xlsx import xlsx_sheets
from recipes.data.readers.tables import (
    HEADER_SEARCH_LINES,
    HiddenCells,
    Line,
    find_known_header,
    non_blank_lines,
    table_rows,
)


def read_workbook(file: DataFile) -> Records:
    """Yield the rows of one sheet of an .xlsx, .xls or .ods file. Raise `UserError` if the file is damaged."""
    with file.seekable() as stream, warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles that it lacks
        try:
            sheet = _choose_sheet(_open_sheets(stream, file), file)
            yield from table_rows(_sheet_lines(sheet), file, f"sheet {sheet.name}, row", is_ragged=True)
        except UserError:
            raise
        except Exception as error:  # a damaged workbook fails in whichever parser meets the damage
            raise UserError(
                f"{file} cannot be read as a workbook: {first_line(error)}. Save it again, without a password."
            ) from error


def _open_sheets(stream: IO[bytes], file: DataFile) -> list[Sheet]:
    """Return the sheets of a workbook, telling .xls, .xlsx and .ods apart by their content."""
    if not file.head:
        raise UserError(f"{file} is empty. Save or export it again.")
    if not file.head.startswith(b"PK"):  # the newer formats are all zip archives
        return xls_sheets(stream)

    archive = zipfile.ZipFile(stream)
    members = archive.namelist()
    if "xl/workbook.xml" in members:
        return xlsx_sheets(stream)
    if "content.xml" in members:
        return ods_sheets(archive)
    if "xl/workbook.bin" in members:
        raise UserError(f"{file} is a binary workbook, whose cells cannot be read as they are shown. Save it as .xlsx.")
    raise UserError(f"{file} is a zip archive, not a workbook. Unpack it, and name the folder or a file in it.")


def _choose_sheet(sheets: list[Sheet], file: DataFile) -> Sheet:
    """Return the sheet that `dataset.sheet` names, or without that setting the one that seems to hold the rows."""
    sheets_by_name = {sheet.name: sheet for sheet in sheets}
    wanted = file.config.sheet
    if wanted is None:
        return _detect_sheet(sheets_by_name, file)
    if wanted not in sheets_by_name:
        hint = did_you_mean(wanted, sheets_by_name)
        raise UserError(f"{file} has no sheet {wanted}.{hint} Set dataset.sheet to one of {', '.join(sheets_by_name)}.")
    return sheets_by_name[wanted]


def _detect_sheet(sheets_by_name: dict[str, Sheet], file: DataFile) -> Sheet:
    """Return the one sheet that could hold the rows. Raise `UserError` if several could.

    Of the sheets that are not empty, visible ones are preferred, and then those with a header of known column names.
    """
    first_lines = {}
    for name, sheet in sheets_by_name.items():
        first_lines[name] = list(itertools.islice(non_blank_lines(_sheet_lines(sheet)), HEADER_SEARCH_LINES))

    non_empty = [name for name in sheets_by_name if first_lines[name]]
    candidates = non_empty
    if not candidates:
        candidates = list(sheets_by_name)[:1]
    visible = [name for name in candidates if not sheets_by_name[name].is_hidden]
    if visible:
        candidates = visible
    with_known_header = [name for name in candidates if find_known_header(first_lines[name], file) is not None]
    if with_known_header:
        candidates = with_known_header

    if len(candidates) > 1:
        raise UserError(
            f"{file} has several sheets that could hold the rows: {', '.join(candidates)}. "
            "Choose one with dataset.sheet=NAME, or several with dataset.mix."
        )
    chosen = candidates[0]
    unread = [name for name in non_empty if name != chosen]
    if unread:
        file.note(f"the sheet {chosen} is read, and not {', '.join(unread)}")
    return sheets_by_name[chosen]


def _sheet_lines(sheet: Sheet) -> Iterator[Line]:
    """Yield each row's number and cells. A cell that is merged down a column is copied into each filled row of it."""
    merged_cells: dict[int, tuple[str, int]] = {}  # by column, the text and the last row of a merged cell from above
    for number, cells, is_hidden, merged_down in sheet.read_rows():
        merged_cells = {
            column: (text, last_row) for column, (text, last_row) in merged_cells.items() if last_row >= number
        }
        if any(cells):
            for column, (text, _) in merged_cells.items():
                cells += [""] * (column + 1 - len(cells))
                cells[column] = text

        for column, last_row in merged_down.items():
            if column < len(cells):
                merged_cells[column] = (cells[column], last_row)

        if is_hidden:
            cells = HiddenCells(cells)
        yield number, cells
