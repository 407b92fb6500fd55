"""Excel and OpenDocument workbooks. A cell is read as the text that the sheet shows."""

from __future__ import annotations

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from recipes.core.errors import UserError, did_you_mean, first_line
from recipes.data.readers.data_file import DataFile, Records
from recipes.data.readers.tables import TITLE_LINES, Line, filled, known_header, table_rows

# By name, a function that gives each sheet's rows of cells.
Sheets = dict[str, Callable[[], Iterable[list[str]]]]
_DIGITS = re.compile(r"(?P<grouped>#,##)?(?P<whole>0+)(\.(?P<places>0+))?(?P<percent>%)?")


def read_workbook(file: DataFile) -> Records:
    with file.seekable() as stream, warnings.catch_warnings(action="ignore"):  # of styles that openpyxl lacks
        try:
            sheets = _open(stream, file)
            name = _choose(sheets, file)
            yield from table_rows(_lines(sheets, name), file, f"sheet {name}, row", is_ragged=True)
        except UserError:
            raise
        except Exception as error:  # a damaged workbook fails in whichever parser meets the damage
            raise UserError(
                f"{file} cannot be read as a workbook: {first_line(error)}. Save it again, without a password."
            ) from error


def _open(stream: IO[bytes], file: DataFile) -> Sheets:
    parts = zipfile.ZipFile(stream).namelist() if zipfile.is_zipfile(stream) else []
    stream.seek(0)
    if "xl/workbook.xml" in parts:  # only openpyxl tells a cell's number format
        import openpyxl

        sheets = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
        return {sheet.title: _formatted_rows(sheet) for sheet in sheets}
    if parts and not {"content.xml", "xl/workbook.bin"} & set(parts):
        raise UserError(f"{file} is a zip archive, not a workbook. Unpack it, and name the folder or a file in it.")
    from python_calamine import CalamineWorkbook

    book = CalamineWorkbook.from_filelike(stream)
    return {name: _plain_rows(book, name) for name in book.sheet_names}


def _formatted_rows(sheet: Any) -> Callable[[], Iterable[list[str]]]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs store a size that is too small, and the rest would be lost
    return lambda: ([_shown(cell.value, cell.number_format, unescape) for cell in row] for row in sheet.iter_rows())


def _plain_rows(book: Any, name: str) -> Callable[[], Iterable[list[str]]]:
    return lambda: (list(map(_shown, row)) for row in book.get_sheet_by_name(name).to_python(skip_empty_area=False))


def _choose(sheets: Sheets, file: DataFile) -> str:
    wanted = file.config.sheet
    if wanted is not None:
        if wanted not in sheets:
            hint = did_you_mean(wanted, sheets)
            raise UserError(f"{file} has no sheet {wanted}.{hint} Set dataset.sheet to one of {', '.join(sheets)}.")
        return wanted
    heads = {name: list(itertools.islice(filled(_lines(sheets, name)), TITLE_LINES)) for name in sheets}
    used = [name for name, head in heads.items() if head] or list(sheets)[:1]
    fitting = [name for name in used if known_header(heads[name], file) is not None] or used
    if len(fitting) > 1:
        raise UserError(
            f"{file} has several sheets that could hold the rows: {', '.join(fitting)}. "
            "Choose one with dataset.sheet=NAME, or several with dataset.mix."
        )
    if others := [name for name in used if name != fitting[0]]:
        file.note(f"the sheet {fitting[0]} is read, and not {', '.join(others)}")
    return fitting[0]


def _lines(sheets: Sheets, name: str) -> Iterator[Line]:
    return enumerate(sheets[name](), 1)


def _shown(value: Any, number_format: str | None = None, unescape: Callable[[str], str] = str) -> str:
    if value is None or isinstance(value, str):
        return unescape(value or "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value.date() if value.time() == datetime.time() else value)
    if not isinstance(value, int | float):
        return str(value)
    if digits := _DIGITS.fullmatch(number_format or ""):
        places, percent = len(digits["places"] or ""), digits["percent"] or ""
        width = len(digits["whole"]) + (places and places + 1)
        return f"{value * (100 if percent else 1):0{width}{',' if digits['grouped'] else ''}.{places}f}{percent}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
