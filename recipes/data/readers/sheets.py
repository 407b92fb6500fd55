"""Excel and OpenDocument workbooks. A cell is read as the text that the sheet shows."""

from __future__ import annotations

import datetime
import functools
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from recipes.core.errors import UserError, did_you_mean, first_line
from recipes.data.formats.cells import Uncomputed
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
    from python_calamine import CalamineWorkbook

    parts = zipfile.ZipFile(stream).namelist() if zipfile.is_zipfile(stream) else []
    stream.seek(0)
    if "xl/workbook.xml" in parts:  # only openpyxl tells a cell's number format
        import openpyxl

        sheets = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
        formulas = functools.cache(lambda: openpyxl.load_workbook(stream, read_only=True))
        rows = {sheet.title: functools.partial(_formatted_rows, sheet, formulas) for sheet in sheets}
        stream.seek(0)
        book = CalamineWorkbook.from_filelike(stream)  # which, unlike openpyxl while it streams, knows merged cells
        return {name: functools.partial(_unmerged, rows[name], book, name) for name in rows}
    if parts and not {"content.xml", "xl/workbook.bin"} & set(parts):
        raise UserError(f"{file} is a zip archive, not a workbook. Unpack it, and name the folder or a file in it.")
    book = CalamineWorkbook.from_filelike(stream)
    return {name: functools.partial(_unmerged, _plain_rows(book, name), book, name) for name in book.sheet_names}


def _formatted_rows(sheet: Any, formulas: Callable[[], Any]) -> Iterator[list[str]]:
    """A formula without a stored value looks like an empty cell, so for those the formulas are read alongside."""
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs store a size that is too small, and the rest would be lost
    written = None
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [_shown(cell.value, cell.number_format, unescape) for cell in row]
        if empty := [at for at, cell in enumerate(row) if _may_be_uncomputed(cell)]:
            if written is None:
                (twin := formulas()[sheet.title]).reset_dimensions()
                written = enumerate(twin.iter_rows(), 1)
            twins = next(row for at, row in written if at == number)
            for at in (at for at in empty if twins[at].data_type == "f"):
                cells[at] = Uncomputed("=")
        yield cells


def _may_be_uncomputed(cell: Any) -> bool:
    return cell.value is None and cell.data_type == "n" and hasattr(cell, "row")  # a gap has no row


def _unmerged(rows: Callable[[], Iterable[list[str]]], book: Any, name: str) -> Iterator[list[str]]:
    """A cell that is merged down a column belongs to each of its rows."""
    merged = book.get_sheet_by_name(name).merged_cell_ranges or ()
    ends = {top: last_row for top, (last_row, _) in merged if last_row > top[0]}
    carried: dict[int, tuple[str, int]] = {}
    for number, cells in enumerate(rows()):
        carried = {column: held for column, held in carried.items() if held[1] >= number}
        for column, (text, _) in carried.items() if any(cells) else ():
            cells += [""] * (column + 1 - len(cells))
            cells[column] = text
        carried |= {at: (text, ends[number, at]) for at, text in enumerate(cells) if (number, at) in ends}
        yield cells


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
