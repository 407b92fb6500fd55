"""Opens a workbook, and chooses the sheet that has the rows."""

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
from recipes.data.readers.tables import TITLE_LINES, HiddenCells, Line, filled, known_header, table_rows


def read_workbook(file: DataFile) -> Records:
    with file.seekable() as stream, warnings.catch_warnings(action="ignore"):  # of styles that openpyxl lacks
        try:
            sheet = _choose(_open(stream, file), file)
            yield from table_rows(_lines(sheet), file, f"sheet {sheet.name}, row", is_ragged=True)
        except UserError:
            raise
        except Exception as error:  # a damaged workbook fails in whichever parser meets the damage
            raise UserError(
                f"{file} cannot be read as a workbook: {first_line(error)}. Save it again, without a password."
            ) from error


def _open(stream: IO[bytes], file: DataFile) -> list[Sheet]:
    if not file.head:
        raise UserError(f"{file} is empty. Save or export it again.")
    if not file.head.startswith(b"PK"):
        return xls_sheets(stream)
    archive = zipfile.ZipFile(stream)
    if "xl/workbook.xml" in archive.namelist():
        return xlsx_sheets(stream)
    if "content.xml" in archive.namelist():
        return ods_sheets(archive)
    if "xl/workbook.bin" in archive.namelist():
        raise UserError(f"{file} is a binary workbook, whose cells cannot be read as they are shown. Save it as .xlsx.")
    raise UserError(f"{file} is a zip archive, not a workbook. Unpack it, and name the folder or a file in it.")


def _choose(sheets: list[Sheet], file: DataFile) -> Sheet:
    by_name, wanted = {sheet.name: sheet for sheet in sheets}, file.config.sheet
    if wanted is not None:
        if wanted not in by_name:
            hint = did_you_mean(wanted, by_name)
            raise UserError(f"{file} has no sheet {wanted}.{hint} Set dataset.sheet to one of {', '.join(by_name)}.")
        return by_name[wanted]
    heads = {sheet.name: list(itertools.islice(filled(_lines(sheet)), TITLE_LINES)) for sheet in sheets}
    used = [name for name, head in heads.items() if head] or list(by_name)[:1]
    visible = [name for name in used if not by_name[name].is_hidden] or used
    fitting = [name for name in visible if known_header(heads[name], file) is not None] or visible
    if len(fitting) > 1:
        raise UserError(
            f"{file} has several sheets that could hold the rows: {', '.join(fitting)}. "
            "Choose one with dataset.sheet=NAME, or several with dataset.mix."
        )
    others = [name for name in used if name != fitting[0]]
    if others:
        file.note(f"the sheet {fitting[0]} is read, and not {', '.join(others)}")
    return by_name[fitting[0]]


def _lines(sheet: Sheet) -> Iterator[Line]:
    """A cell that is merged down a column belongs to each of its rows."""
    carried: dict[int, tuple[str, int]] = {}  # by column, its text and its last row
    for number, cells, is_hidden, merged_down in sheet.rows():
        carried = {column: (text, last) for column, (text, last) in carried.items() if last >= number}
        for column, (text, _) in carried.items() if any(cells) else ():
            cells += [""] * (column + 1 - len(cells))
            cells[column] = text
        carried |= {column: (cells[column], last) for column, last in merged_down.items() if column < len(cells)}
        yield number, HiddenCells(cells) if is_hidden else cells
