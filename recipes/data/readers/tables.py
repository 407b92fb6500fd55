"""Turns the lines of a CSV file or a sheet into rows: finds the header, and passes over what is not data."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from recipes.core.errors import UserError
from recipes.data.examples import BrokenRow, PartlyRead, UselessRow
from recipes.data.formats.columns import field_of, plain_name
from recipes.data.formats.detection import HeadedRow
from recipes.data.readers.data_file import DataFile, Records

# A line's number, with its cells or with what is wrong with it.
Line = tuple[int, list[str] | BrokenRow]
TITLE_LINES = 20


class HiddenCells(list[str]):
    """Those of a row that its sheet does not show."""


class SeveralLines(BrokenRow):
    """A quote that is never closed has made one row of what may be many."""


def filled(lines: Iterable[Line]) -> Iterator[Line]:
    return (line for line in lines if isinstance(line[1], BrokenRow) or any(map(str.strip, line[1])))


def known_header(first_lines: list[Line], file: DataFile) -> int | None:
    """Return the index of the first line that names columns that we know, or None if none does."""
    for index, (_, cells) in enumerate(first_lines):
        if isinstance(cells, list) and _width(cells) > 1 and file.is_row(cells):
            return index
    # A lone word such as "Conversations" may be a title or a cell, so it counts only at the top and as a last resort.
    if first_lines and _is_lone_column_name(first_lines[0], file):
        return 0
    return None


def _is_lone_column_name(line: Line, file: DataFile) -> bool:
    """Whether the line has one filled cell, which names a whole row, as `text` does, or a field, as `prompt` does."""
    _, cells = line
    if not isinstance(cells, list) or _width(cells) != 1:
        return False
    return file.is_row(cells) or any(field_of(cell) for cell in cells)


def table_rows(lines: Iterable[Line], file: DataFile, unit: str, *, is_ragged: bool = False) -> Records:
    """`unit` is the word for a line in messages. In a ragged table, a line ends with its last filled cell."""
    lines, to_search = itertools.tee(lines)
    found = _find_header(filled(to_search), file, unit)
    if found is None:
        return
    del to_search  # or it would keep every line
    header_line, header = found
    names = _column_names(header, file)
    lines = itertools.dropwhile(lambda line: line[0] <= header_line, lines)
    lines = _with_empty_rows(lines, header_line, len(names), is_ragged) if file.keeps_every_row else filled(lines)
    for number, cells in lines:
        if isinstance(cells, SeveralLines) and file.keeps_every_row:
            raise UserError(f"{file}, {unit} {number}: {cells}")
        if isinstance(cells, BrokenRow):
            yield f"{unit} {number}", cells
        elif isinstance(cells, HiddenCells) and not file.keeps_every_row:
            yield f"{unit} {number}", UselessRow("hidden in the sheet")
        elif file.keeps_every_row or cells[: len(header)] != header:  # files that were joined repeat it
            yield f"{unit} {number}", _row(names, cells, is_ragged)


def _with_empty_rows(below: Iterable[Line], header_line: int, width: int, is_ragged: bool) -> Iterator[Line]:
    """The lines below the header, with the empty rows that a spreadsheet would show among them."""
    if is_ragged:  # a sheet goes on for ever, so its last row is the last that is filled
        last = header_line
        for line in filled(below):
            yield from ((number, []) for number in range(last + 1, line[0]))
            yield line
            last = line[0]
        return
    for number, cells in below:
        if cells != []:
            yield number, cells
        elif width == 1:  # in a wider table an empty row has its separators
            yield number, [""]


def _find_header(lines: Iterator[Line], file: DataFile, unit: str) -> tuple[int, list[str]] | None:
    """Return the number of the header's line, and its cells."""
    if isinstance(file.config.header, list):
        return 0, file.config.header
    if isinstance(wanted := file.config.header, int):
        lines = itertools.dropwhile(lambda line: line[0] < wanted, lines)
    first = list(itertools.islice(lines, TITLE_LINES))
    if not first:
        return None
    index = 0 if isinstance(wanted, int) else known_header(first, file)
    if index is None:  # a title fills one cell, where the table fills several
        index = next((at for at, (_, cells) in enumerate(first) if isinstance(cells, list) and _width(cells) > 1), 0)
        index = index if 2 * index < len(first) else 0
    number, header = first[index]
    if isinstance(header, BrokenRow):
        raise UserError(f"{file}, {unit} {number}: {header}")
    if index:
        looks_like_data = any(isinstance(cells, list) and _width(cells) >= _width(header) for _, cells in first[:index])
        file.note(
            f"the header is {unit} {number}, and what is above it is not read. dataset.header names another",
            is_warning=looks_like_data,
        )
    return number, header[: _length(header)]


def _column_names(header: list[str], file: DataFile) -> list[str]:
    names = [name.strip().lstrip("\ufeff") or f"column {number}" for number, name in enumerate(header, 1)]
    seen = set()
    for name in names:
        if plain_name(name) in seen:
            raise UserError(f"{file} has two columns named {name[:60]}. Rename one.")
        seen.add(plain_name(name))
    return names


def _row(names: list[str], cells: list[str], is_ragged: bool) -> Any:
    """A sheet's cells cannot slip, so there one beyond the header is just a column without a name."""
    if len(cells) == len(names):
        return HeadedRow(zip(names, cells, strict=True))
    all_names = names + [f"column {number + 1}" for number in range(len(names), _length(cells))]
    row = HeadedRow(zip(all_names, itertools.chain(cells, itertools.repeat("")), strict=False))
    if is_ragged or (len(cells) > len(names) and all_names == names):
        return row
    problem = f"it has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header has {len(names)}."
    return PartlyRead(f"{problem} Put cells that hold the separator or a line break in double quotes.", row)


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _length(cells: list[str]) -> int:
    """The number of cells up to the last filled one."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)
