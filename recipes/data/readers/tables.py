"""Turns the lines of a CSV file or a sheet into rows: finds the header, and skips what is not data."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from recipes.core.errors import UserError
from recipes.data.examples import BrokenRow, PartlyRead, UselessRow
from recipes.data.formats.columns import field_of, plain_name
from recipes.data.formats.detection import HeadedRow
from recipes.data.readers.data_file import DataFile, Records

# A line's number, with its cells or with the BrokenRow that says why they could not be read.
Line = tuple[int, list[str] | BrokenRow]
HEADER_SEARCH_LINES = 20  # a title may come first, so the header is looked for in this many non-blank lines


class HiddenCells(list[str]):
    """The cells of a row that is hidden in its sheet."""


class UnclosedQuote(BrokenRow):
    """A quote that is never closed has made one row of several lines, which may have been meant as many rows."""


@dataclass(frozen=True)
class _Header:
    """A table's header, without its trailing blank cells."""

    line_number: int  # 0 if the config gives the names, and the file has no header
    cells: list[str]


def table_rows(lines: Iterable[Line], file: DataFile, unit: str, *, is_ragged: bool = False) -> Records:
    """Find a table's header, and yield each line below it as a row that is keyed by the header's names.

    `unit` is the word for a line in messages. In a ragged table, such as a sheet, a line ends with its last filled
    cell, so lines may differ in length.
    """
    lines, lines_to_search = itertools.tee(lines)
    header = _find_header(non_blank_lines(lines_to_search), file, unit)
    if header is None:
        return
    del lines_to_search  # or `tee` would keep every line in memory
    names = _column_names(header.cells, file)

    body: Iterator[Line] = itertools.dropwhile(lambda line: line[0] <= header.line_number, lines)
    if not file.keeps_every_row:
        body = non_blank_lines(body)
    elif is_ragged:
        body = _with_empty_sheet_rows(body, header.line_number)
    else:
        body = _with_empty_csv_rows(body, len(names))

    for number, cells in body:
        place = f"{unit} {number}"
        if isinstance(cells, BrokenRow):
            if isinstance(cells, UnclosedQuote) and file.keeps_every_row:
                raise UserError(f"{file}, {place}: {cells}")
            yield place, cells
        elif isinstance(cells, HiddenCells) and not file.keeps_every_row:
            yield place, UselessRow("hidden in the sheet")
        elif file.keeps_every_row or cells[: len(names)] != header.cells:  # files that were joined repeat the header
            yield place, _name_cells(names, cells, is_ragged)


def non_blank_lines(lines: Iterable[Line]) -> Iterator[Line]:
    """Yield the lines that are broken or that have text in some cell."""
    for line in lines:
        _, cells = line
        if isinstance(cells, BrokenRow) or any(map(str.strip, cells)):
            yield line


def find_known_header(first_lines: list[Line], file: DataFile) -> int | None:
    """Return the index of the first line whose cells are known column names, or None if there is no such line."""
    for index, (_, cells) in enumerate(first_lines):
        if isinstance(cells, list) and _count_filled(cells) > 1 and file.has_known_columns(cells):
            return index
    # A lone word such as "Conversations" may be a title or a cell, so it counts only at the top and as a last resort.
    if first_lines and _is_lone_column_name(first_lines[0], file):
        return 0
    return None


def _is_lone_column_name(line: Line, file: DataFile) -> bool:
    """Return whether a line has one filled cell, which names a whole row (as `text` does) or a field (`prompt`)."""
    _, cells = line
    if not isinstance(cells, list) or _count_filled(cells) != 1:
        return False
    return file.has_known_columns(cells) or any(field_of(cell) for cell in cells)


def _with_empty_sheet_rows(body: Iterable[Line], header_line_number: int) -> Iterator[Line]:
    """Yield a sheet's lines below the header, with a line of no cells for each row that is blank or missing.

    A sheet goes on for ever, so nothing is yielded after its last filled row.
    """
    previous_number = header_line_number
    for number, cells in non_blank_lines(body):
        for empty_number in range(previous_number + 1, number):
            yield empty_number, []
        yield number, cells
        previous_number = number


def _with_empty_csv_rows(body: Iterable[Line], column_count: int) -> Iterator[Line]:
    """Yield a CSV file's lines below the header, including the empty rows that a spreadsheet would show.

    A blank line is a row only in a table of one column. In a wider table an empty row has its separators.
    """
    for number, cells in body:
        is_blank_line = isinstance(cells, list) and len(cells) <= 1 and _count_filled(cells) == 0
        if not is_blank_line:
            yield number, cells
        elif column_count == 1:
            yield number, cells or [""]


def _find_header(lines: Iterator[Line], file: DataFile, unit: str) -> _Header | None:
    """Return the header among a table's non-blank lines, or None if there are no lines.

    `dataset.header` may give the column names or the header's line number. Otherwise the header is detected, and the
    user is told if lines above it are skipped.
    """
    setting = file.config.header
    if isinstance(setting, list):
        return _Header(0, setting)
    if isinstance(setting, int):
        lines = itertools.dropwhile(lambda line: line[0] < setting, lines)
    first_lines = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    if not first_lines:
        return None

    index = 0 if isinstance(setting, int) else _detect_header(first_lines, file)
    number, header_cells = first_lines[index]
    if isinstance(header_cells, BrokenRow):
        raise UserError(f"{file}, {unit} {number}: {header_cells}")

    if index > 0:
        widest_above = max(_count_filled(cells) for _, cells in first_lines[:index])
        may_skip_data = widest_above >= _count_filled(header_cells)
        file.note(
            f"the header is {unit} {number}, and what is above it is not read. dataset.header names another",
            is_warning=may_skip_data,
        )
    return _Header(number, header_cells[: _length_without_trailing_blanks(header_cells)])


def _detect_header(first_lines: list[Line], file: DataFile) -> int:
    """Return the index of the line that is most likely the header.

    That is the line with known column names. Failing that, a title fills one cell where a table fills several, so it
    is the first line with several filled cells, if that is in the first half of the lines. Otherwise it is line 0.
    """
    known = find_known_header(first_lines, file)
    if known is not None:
        return known
    for index, (_, cells) in enumerate(first_lines):
        if 2 * index < len(first_lines) and _count_filled(cells) > 1:
            return index
    return 0


def _column_names(header_cells: list[str], file: DataFile) -> list[str]:
    """Return the header's names, tidied, with "column N" for a blank cell. Raise `UserError` if two are alike."""
    names = []
    seen = set()
    for number, cell in enumerate(header_cells, 1):
        name = cell.strip().lstrip("\ufeff") or f"column {number}"
        if plain_name(name) in seen:
            raise UserError(f"{file} has two columns named {name[:60]}. Rename one.")
        seen.add(plain_name(name))
        names.append(name)
    return names


def _name_cells(names: list[str], cells: list[str], is_ragged: bool) -> HeadedRow | PartlyRead:
    """Return a line's cells keyed by the column names, or a `PartlyRead` if a CSV line has too few or too many.

    In a ragged table (a sheet) cells cannot slip into the wrong column, so a missing cell is just empty, and a cell
    beyond the header is a column without a name.
    """
    if len(cells) == len(names):
        return HeadedRow(zip(names, cells, strict=True))

    extra_names = [f"column {index + 1}" for index in range(len(names), _length_without_trailing_blanks(cells))]
    padded_cells = itertools.chain(cells, itertools.repeat(""))
    row = HeadedRow(zip(names + extra_names, padded_cells, strict=False))
    has_only_extra_blanks = len(cells) > len(names) and not extra_names
    if is_ragged or has_only_extra_blanks:
        return row

    noun = "cells" if len(cells) > 1 else "cell"
    problem = f"it has {len(cells)} {noun}, but the header has {len(names)}."
    return PartlyRead(f"{problem} Put cells that hold the separator or a line break in double quotes.", row)


def _count_filled(cells: list[str] | BrokenRow) -> int:
    """Return how many of a line's cells hold more than white space. A broken line has none."""
    if isinstance(cells, BrokenRow):
        return 0
    return sum(1 for cell in cells if cell.strip())


def _length_without_trailing_blanks(cells: list[str]) -> int:
    """Return the number of cells up to and including the last filled one."""
    length = len(cells)
    while length > 0 and not cells[length - 1].strip():
        length -= 1
    return length
