"""Writes rows as the kind of file that a suffix names, whole or not at all, and a window at a time."""

from __future__ import annotations

import base64
import csv
import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from recipes.core.errors import UserError
from recipes.data.formats.cells import Uncomputed
from recipes.predict.formulas import is_formula
from recipes.run_folder.durable import PARTIAL, publish_file

Windows = Callable[[], Iterable[list[dict[str, Any]]]]  # each call gives all the rows again, a window at a time

_MAX_SHEET_ROWS = 1_048_575  # below the header
_MAX_CELL_CHARACTERS = 32_767
# The characters that XML cannot hold, and an underscore that Excel would take for the start of an escape like _x0041_.
_NEEDS_EXCEL_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def check_destination(to: Path) -> None:
    """Raise a `UserError` unless `to` is a new file, of a kind that can be written, in a place that can hold it."""
    if to.suffix.lower() not in _WRITERS:
        raise UserError(f"name the output with to=FILE, ending in {', '.join(_WRITERS)}.")
    if to.exists() or to.is_symlink():
        raise UserError(f"{to} exists already, and is never overwritten. Name a new file with to=.")
    nearest_existing = next(path for path in to.absolute().parents if path.exists())
    if nearest_existing.is_file():
        raise UserError(f"{nearest_existing} is a file, not a folder. Name another to=.")


def check_size(to: Path, rows: int) -> None:
    """Raise a `UserError` if `to` is an Excel file and a sheet cannot hold that many rows."""
    if to.suffix.lower() == ".xlsx" and rows > _MAX_SHEET_ROWS:
        raise UserError(f"a sheet holds {_MAX_SHEET_ROWS:,} rows, and there are more. Write a .csv or .parquet file.")


def write_table(to: Path, columns: list[str], windows: Windows) -> list[str]:
    """Write the rows to `to`, in the format that its suffix names. Return warnings about values that had to change."""
    write = _WRITERS[to.suffix.lower()]
    partial = to.with_name(f".{to.name}{PARTIAL}")
    try:
        warnings = write(partial, columns, windows)
        check_destination(to)
        publish_file(partial, to)
    finally:
        partial.unlink(missing_ok=True)
    return warnings


def _write_jsonl(path: Path, columns: list[str], windows: Windows) -> list[str]:
    """Write each row as a line of JSON. No value has to change, so return no warnings."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(_to_json(row) + "\n" for row in _all_rows(windows))
    return []


def _write_delimited(separator: str, path: Path, columns: list[str], windows: Windows) -> list[str]:
    """Write a CSV or TSV file. Put a ' before each cell that a spreadsheet would run, and return a warning if any."""
    escaped = 0
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel takes a file without the BOM for ANSI
        writer = csv.writer(file, delimiter=separator)
        for cells in _header_and_rows(columns, windows):
            texts = []
            for cell in cells:
                text = _cell_text(cell)
                if is_formula(text):
                    text = "'" + text
                    escaped += 1
                texts.append(text)
            writer.writerow(texts)

    if not escaped:
        return []
    return [
        f"a ' was put before {escaped:,} of the cells, which a spreadsheet would otherwise run as formulas. "
        "A .jsonl or .xlsx file keeps them as they are."
    ]


def _write_workbook(path: Path, columns: list[str], windows: Windows) -> list[str]:
    """Write an Excel workbook of one sheet. Return a warning if any cell is longer than Excel allows."""
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")
    too_long = 0
    for values in _header_and_rows(columns, windows):
        cells = []
        for value in values:
            if value is None or (isinstance(value, int | float) and abs(value) < 1e15):  # Excel keeps 15 digits
                cells.append(value)
                continue
            text = _NEEDS_EXCEL_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", _cell_text(value))
            if len(text) > _MAX_CELL_CHARACTERS:
                too_long += 1
            cell = WriteOnlyCell(sheet, text)
            cell.data_type = "s"  # a string, even if it starts with "="
            cells.append(cell)
        sheet.append(cells)
    book.save(path)

    if not too_long:
        return []
    return [
        f"cells that are cut at Excel's {_MAX_CELL_CHARACTERS:,} characters: {too_long:,}. "
        "Other kinds of file keep all."
    ]


def _write_parquet(path: Path, columns: list[str], windows: Windows) -> list[str]:
    """Write a Parquet file. A column whose values share no type is written as text, and named in a returned warning."""
    import pyarrow
    from pyarrow import parquet

    types = _arrow_types(columns, windows)
    text_columns = sorted(set(columns) - types.keys())
    schema = pyarrow.schema({name: types.get(name, pyarrow.string()) for name in columns})
    with parquet.ParquetWriter(path, schema) as writer:
        for window in windows():
            rows = []
            for row in window:
                as_text = {name: _cell_text(row[name]) for name in text_columns if row.get(name) is not None}
                rows.append(row | as_text)
            writer.write_table(pyarrow.Table.from_pylist(rows, schema))

    if not text_columns:
        return []
    return [f"columns with values of several types are written as text: {', '.join(text_columns)}."]


def _arrow_types(columns: list[str], windows: Windows) -> dict[str, Any]:
    """Return the Arrow type that fits all values of each column. Leave out a column for which Parquet has none."""
    import pyarrow

    schemas = {name: pyarrow.schema({name: pyarrow.null()}) for name in columns}  # each has just its own column
    for window in windows():
        for name in list(schemas):
            try:
                window_type = pyarrow.array([row.get(name) for row in window]).type
                window_schema = pyarrow.schema({name: window_type})
                schemas[name] = pyarrow.unify_schemas([schemas[name], window_schema], promote_options="permissive")
            except (pyarrow.ArrowException, ValueError, OverflowError):
                del schemas[name]

    types = {}
    for name, schema in schemas.items():
        if "struct<>" not in str(schema.types[0]):  # Parquet cannot hold a struct without fields
            types[name] = schema.types[0]
    return types


def _all_rows(windows: Windows) -> Iterator[dict[str, Any]]:
    """Yield the rows of all windows, one by one."""
    for window in windows():
        yield from window


def _header_and_rows(columns: list[str], windows: Windows) -> Iterator[list[Any]]:
    """Yield the columns' names, and then each row's values in that order, with None for a value that it lacks."""
    yield list(columns)
    for row in _all_rows(windows):
        yield [row.get(name) for name in columns]


def _cell_text(value: Any) -> str:
    """Return a value as the text of a cell: empty if it is missing, and as JSON if it is a dict, a list or a bool."""
    if value is None or isinstance(value, Uncomputed) or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = _to_json(value) if isinstance(value, dict | list | bool) else _to_string(value)
    return text.encode(errors="backslashreplace").decode()  # escapes lone surrogates, which UTF-8 cannot hold


def _to_json(value: Any) -> str:
    """Return the value as JSON, in which any type that JSON lacks becomes a string."""
    return json.dumps(value, ensure_ascii=False, default=_to_string)


def _to_string(value: Any) -> str:
    """Return `str(value)`, except that binary data such as an image is given in base64, which our readers take."""
    if isinstance(value, bytes) and b"\0" in value:
        return base64.b64encode(value).decode()
    return str(value)


_WRITERS: dict[str, Callable[[Path, list[str], Windows], list[str]]] = {
    ".jsonl": _write_jsonl,
    ".csv": functools.partial(_write_delimited, ","),
    ".tsv": functools.partial(_write_delimited, "\t"),
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet,
}
