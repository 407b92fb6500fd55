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

Windows = Callable[[], Iterable[list[dict[str, Any]]]]  # gives the rows anew each time

_SHEET_ROWS, _CELL_CHARACTERS = 1_048_575, 32_767
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def check_destination(to: Path) -> None:
    if to.suffix.lower() not in _WRITERS:
        raise UserError(f"name the output with to=FILE, ending in {', '.join(_WRITERS)}.")
    if to.exists() or to.is_symlink():
        raise UserError(f"{to} exists already, and is never overwritten. Name a new file with to=.")
    if (blocking := next(path for path in to.absolute().parents if path.exists())).is_file():
        raise UserError(f"{blocking} is a file, not a folder. Name another to=.")


def check_size(to: Path, rows: int) -> None:
    if to.suffix.lower() == ".xlsx" and rows > _SHEET_ROWS:
        raise UserError(f"a sheet holds {_SHEET_ROWS:,} rows, and there are more. Write a .csv or .parquet file.")


def write_table(to: Path, columns: list[str], windows: Windows) -> list[str]:
    """Returns what the kind of file made it change."""
    partial = to.with_name(f".{to.name}{PARTIAL}")
    try:
        changes = list(_WRITERS[to.suffix.lower()](partial, columns, windows))
        check_destination(to)
        publish_file(partial, to)
    finally:
        partial.unlink(missing_ok=True)
    return changes


def _jsonl(path: Path, columns: list[str], windows: Windows) -> Iterable[str]:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(_json(row) + "\n" for row in _rows(windows))
    return ()


def _delimited(separator: str, path: Path, columns: list[str], windows: Windows) -> Iterator[str]:
    guarded = 0
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel takes a file without the mark for ANSI
        writer = csv.writer(file, delimiter=separator)
        for cells in _lines(columns, windows):
            texts = list(map(_text, cells))
            risky = list(map(is_formula, texts))
            writer.writerow("'" * is_risky + text for is_risky, text in zip(risky, texts, strict=True))
            guarded += sum(risky)
    if guarded:
        yield (
            f"a ' was put before {guarded:,} of the cells, which a spreadsheet would otherwise run as formulas. "
            "A .jsonl or .xlsx file keeps them as they are."
        )


def _workbook(path: Path, columns: list[str], windows: Windows) -> Iterator[str]:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book, cut = openpyxl.Workbook(write_only=True), 0
    sheet = book.create_sheet("predictions")

    def cell_of(value: Any) -> Any:
        nonlocal cut
        if value is None or (isinstance(value, int | float) and abs(value) < 1e15):  # Excel keeps 15 digits
            return value
        text = _NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", _text(value))
        cut += len(text) > _CELL_CHARACTERS
        (cell := WriteOnlyCell(sheet, text)).data_type = "s"
        return cell

    for cells in _lines(columns, windows):
        sheet.append(list(map(cell_of, cells)))
    book.save(path)
    if cut:
        yield f"cells that are cut at Excel's {_CELL_CHARACTERS:,} characters: {cut:,}. Other kinds of file keep all."


def _parquet(path: Path, columns: list[str], windows: Windows) -> Iterator[str]:
    import pyarrow
    from pyarrow import parquet

    mixed = set[str]()
    types = {name: pyarrow.schema({name: pyarrow.null()}) for name in columns}
    for window in windows():
        for name in types.keys() - mixed:
            try:
                found = pyarrow.schema({name: pyarrow.array([row.get(name) for row in window]).type})
                types[name] = pyarrow.unify_schemas([types[name], found], promote_options="permissive")
            except (pyarrow.ArrowException, ValueError, OverflowError):
                mixed.add(name)
    mixed |= {name for name in columns if "struct<>" in str(types[name].types[0])}  # which Parquet cannot hold
    schema = pyarrow.schema({name: pyarrow.string() if name in mixed else types[name].types[0] for name in columns})
    with parquet.ParquetWriter(path, schema) as writer:
        for window in windows():
            rows = [row | {name: _text(row[name]) for name in mixed if row.get(name) is not None} for row in window]
            writer.write_table(pyarrow.Table.from_pylist(rows, schema))
    if mixed:
        yield f"columns with values of several types are written as text: {', '.join(sorted(mixed))}."


def _rows(windows: Windows) -> Iterator[dict[str, Any]]:
    return (row for window in windows() for row in window)


def _lines(columns: list[str], windows: Windows) -> Iterator[list[Any]]:
    yield list(columns)
    yield from ([row.get(name) for name in columns] for row in _rows(windows))


def _text(value: Any) -> str:
    if value is None or isinstance(value, Uncomputed) or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = _json(value) if isinstance(value, dict | list | bool) else _spelt(value)
    return text.encode(errors="backslashreplace").decode()


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_spelt)


def _spelt(value: Any) -> str:
    """Bytes, such as an image's, in base64, in which they are read again."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) and b"\0" in value else str(value)


_WRITERS: dict[str, Callable[[Path, list[str], Windows], Iterable[str]]] = {
    ".jsonl": _jsonl,
    ".csv": functools.partial(_delimited, ","),
    ".tsv": functools.partial(_delimited, "\t"),
    ".xlsx": _workbook,
    ".parquet": _parquet,
}
