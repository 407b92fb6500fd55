"""Reads CSV, TSV and other delimited text. Every cell stays a string."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from recipes.core.errors import UserError
from recipes.data.examples import BrokenRow, PartlyRead
from recipes.data.limits import MAX_CHARACTERS, TooLong
from recipes.data.readers.data_file import DataFile, Records, data_suffix
from recipes.data.readers.tables import (
    HEADER_SEARCH_LINES,
    Line,
    UnclosedQuote,
    find_known_header,
    non_blank_lines,
    table_rows,
)

Dialect = dict[str, Any]  # keyword arguments for `csv.reader`

_SEPARATOR_DECLARATION = re.compile(r'\A"?sep=(.)"?\n')  # a line that some programs write for Excel
_NON_TAB_SEPARATORS = (",", ";", "|")  # a file named .tsv may have one of these in place of tabs
_SEPARATOR_SAMPLE_SIZE = 30_000  # characters from which the separator is detected
_SHORT_HEADER_SEARCH_LINES = 5  # for a file that may be no table at all
_QUOTING_SAMPLE_LINES = 20_000
_MAX_LINE_LENGTH = MAX_CHARACTERS + 2  # over the limit on a row, even if the last character is the line's end
_SHEET_ERRORS = frozenset(("#N/A", "#REF!", "#DIV/0!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!"))


@dataclass(frozen=True)
class _KnownHeader:
    """A header of known column names, as one separator splits it."""

    separator: str
    width: int  # in cells
    widths_below: list[int]  # of the first few lines under the header


def looks_like_table(file: DataFile) -> bool:
    """Return whether a file, whatever its name, begins as a table with several columns of known names."""
    if isinstance(file.config.header, list):
        return True
    header = _widest_known_header(file, search_lines=_SHORT_HEADER_SEARCH_LINES)
    if header is None or header.width <= 1:
        return False
    # Prose may have such a line too, so at least half of the lines below must be as wide as the header.
    return 2 * header.widths_below.count(header.width) >= len(header.widths_below)


def read_delimited(file: DataFile) -> Records:
    """Yield the rows of a delimited file, detecting its separator, quoting and header unless the config names them."""
    separator = _choose_separator(file)
    dialect: Dialect = {"delimiter": separator, "skipinitialspace": _has_space_after_separators(file, separator)}

    # Programs often write TSV without quoting, and a cell may then begin with a quote of its own.
    unquoted = dialect | {"quoting": csv.QUOTE_NONE}
    may_be_unquoted = file.config.quotes == "auto" and separator == "\t" and not _has_uneven_lines(file, unquoted)
    if file.config.quotes is False or (may_be_unquoted and _has_uneven_lines(file, dialect)):
        dialect = unquoted

    lines = _parse_lines(file.lines(_MAX_LINE_LENGTH), dialect, skip_long_rows=file.config.skip_broken)
    if may_be_unquoted:
        lines = _refuse_ambiguous_quotes(lines, file)
    lines = _warn_of_sheet_errors(lines, file)
    yield from table_rows(lines, file, "line")


def _has_space_after_separators(file: DataFile, separator: str) -> bool:
    """Return whether a space follows every separator in the first line that has one, as in `a, b, c`."""
    for line in file.text_head.split("\n"):
        if separator in line and not _SEPARATOR_DECLARATION.match(line):
            return line.count(separator) == line.count(f"{separator} ")
    return False


def _choose_separator(file: DataFile) -> str:
    """Return `dataset.separator`, or the separator that splits a known header, or else the most consistent one.

    The header is tried first because every detector takes the commas in cells such as `a, b, c` for the separator.
    TSV leaves such commas unquoted, so a TSV file whose first line has no other separator keeps the tab.
    """
    if file.config.separator in ("tab", r"\t"):
        return "\t"
    if file.config.separator != "auto":
        return file.config.separator

    header = _widest_known_header(file, search_lines=HEADER_SEARCH_LINES)
    if header is not None:
        return header.separator

    first_line = file.text_head.lstrip().partition("\n")[0]
    if _is_tsv(file) and not any(separator in first_line for separator in _NON_TAB_SEPARATORS):
        return "\t"
    return _most_consistent_separator(file)


def _most_consistent_separator(file: DataFile) -> str:
    """Return the separator under which CleverCSV finds the start of the file most like a regular table."""
    from clevercsv.consistency import ConsistencyDetector
    from clevercsv.dialect import SimpleDialect

    dialects = [SimpleDialect(separator, quotechar='"', escapechar="") for separator in _candidate_separators(file)]
    sample = file.text_head[:_SEPARATOR_SAMPLE_SIZE].replace("\0", "")
    scores = ConsistencyDetector(skip=False).compute_consistency_scores(sample, dialects)
    return max(dialects, key=lambda dialect: scores[dialect].Q).delimiter


def _is_tsv(file: DataFile) -> bool:
    """Return whether a file is named as one with tabs, also if it is compressed, as `rows.tsv.gz` is."""
    return data_suffix(file.path) == ".tsv"


def _candidate_separators(file: DataFile) -> list[str]:
    """Return the separators to try on a file. The first is taken for a table of one column."""
    if _is_tsv(file):
        return ["\t", *_NON_TAB_SEPARATORS]
    return [",", "\t", ";", "|"]


def _widest_known_header(file: DataFile, search_lines: int) -> _KnownHeader | None:
    """Try each separator on the file's first lines, and return the widest header of known names that any gives.

    The header must be among the first `search_lines` lines that are not blank. Return None if there is no such header.
    """
    headers = []
    for separator in _candidate_separators(file):
        text = io.StringIO(file.text_head.rstrip("\n"))
        lines = _parse_lines(text, {"delimiter": separator, "skipinitialspace": True})
        first_lines = list(itertools.islice(non_blank_lines(lines), HEADER_SEARCH_LINES))
        index = find_known_header(first_lines[:search_lines], file)
        if index is not None:
            widths = [_cell_count(cells) for _, cells in first_lines[index:]]
            headers.append(_KnownHeader(separator, width=widths[0], widths_below=widths[1:]))
    return max(headers, key=lambda header: header.width, default=None)


def _cell_count(cells: list[str] | BrokenRow) -> int:
    """Return the number of cells in a line, or 0 for a line that could not be parsed."""
    return len(cells) if isinstance(cells, list) else 0


def _has_uneven_lines(file: DataFile, dialect: Dialect) -> bool:
    """Return whether, under this dialect, any of the file's first lines is broken or differs in width from the rest.

    Lines of a single cell at the top are ignored, since they may be a title.
    """
    lines = non_blank_lines(_parse_lines(file.lines(_MAX_LINE_LENGTH), dialect))
    widths = [_cell_count(cells) for _, cells in itertools.islice(lines, _QUOTING_SAMPLE_LINES)]
    widths_below_title = set(itertools.dropwhile(lambda width: width == 1, widths))
    return len(widths_below_title) > 1 or 0 in widths_below_title


def _warn_of_sheet_errors(lines: Iterator[Line], file: DataFile) -> Iterator[Line]:
    """Yield the lines unchanged, and warn of the first that holds a spreadsheet's error, such as #N/A.

    A CSV file does not tell a failed formula from text that spells the error, so the row is not refused.
    """
    for number, cells in lines:
        yield number, cells
        if isinstance(cells, list) and not _SHEET_ERRORS.isdisjoint(cells):
            error = min(_SHEET_ERRORS.intersection(cells))
            file.note(f"line {number} has {error}, which a spreadsheet shows for a failed formula", is_warning=True)
            break
    yield from lines


def _refuse_ambiguous_quotes(lines: Iterator[Line], file: DataFile) -> Iterator[Line]:
    """Yield a TSV file's lines unchanged, but raise `UserError` at a row that could also be read as several rows.

    Two stray quotes join the rows between them into what looks like one row with a cell of several lines.
    """
    for number, cells in lines:
        if isinstance(cells, list) and len(cells) > 1:
            text_lines = "\t".join(cells).split("\n")
            tabs_in_a_row = len(cells) - 1
            if len(text_lines) > 1 and all(line.count("\t") == tabs_in_a_row for line in text_lines):
                raise UserError(
                    f"{file}, line {number}: a quote opens a cell there, and another closes it on line "
                    f"{number + len(text_lines) - 1}, but each of those lines could be a row. Say which is meant:\n"
                    "  dataset.quotes=false  quotes are part of the text, and each line is a row\n"
                    "  dataset.quotes=true  they enclose one cell of several lines"
                )
        yield number, cells


def _parse_lines(text_lines: Iterator[str], dialect: Dialect, *, skip_long_rows: bool = False) -> Iterator[Line]:
    """Parse text as CSV, and yield each row's line number with its cells, or with a `BrokenRow` if it is invalid.

    Parsing stops after a row that is too long, since its end may be gigabytes away, unless `skip_long_rows` is set.
    """
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE_LENGTH))
    feeder = _LineFeeder(text_lines)
    reader = csv.reader(feeder, strict=True, **dialect)
    while True:
        number = feeder.line_count + 1
        feeder.row_length = 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except TooLong as error:
            yield number, error
            if not skip_long_rows:
                return
            feeder.skip_rest_of_line()
        except csv.Error as error:
            yield number, _invalid_csv_row(error, number, feeder)
        else:
            if number == 1 and cells[:1] in (["sep="], [f"sep={dialect['delimiter']}"]):
                cells = []  # the line only declares the separator, for Excel
            yield number, cells


def _invalid_csv_row(error: csv.Error, first_line_number: int, feeder: _LineFeeder) -> BrokenRow:
    """Return the `BrokenRow` for a row that `csv` refused, which runs from the given line to the last one fed."""
    problem = f"it is not valid CSV: {error}."
    fix = 'Quote such a cell, and write its " as "".'
    if feeder.line_count > first_line_number:
        span = f"Lines {first_line_number} to {feeder.line_count} were taken for one row."
        return UnclosedQuote(f"{problem} {span} {fix}")
    return PartlyRead(f"{problem} {fix}", {"line": feeder.last_line.rstrip("\n")})


class _LineFeeder(Iterator[str]):
    """Feeds lines to `csv.reader` and counts them. It limits the length of a row, where `csv` only limits a cell."""

    def __init__(self, text_lines: Iterator[str]) -> None:
        self._text_lines = text_lines
        self.last_line = ""
        self.line_count = 0
        self.row_length = 0  # in characters; the caller resets it before each row

    def __next__(self) -> str:
        """Return the next line. Raise `TooLong` if the current row, without its last line end, is over the limit."""
        line = next(self._text_lines)
        self.last_line = line
        self.line_count += 1
        self.row_length += len(line)
        if self.row_length > MAX_CHARACTERS:
            only_line_end_is_over = self.row_length == MAX_CHARACTERS + 1 and line.endswith("\n")
            if not only_line_end_is_over:
                raise TooLong
        return line

    def skip_rest_of_line(self) -> None:
        """Discard the remaining pieces of a line that was too long to come in one piece."""
        while not self.last_line.endswith("\n"):
            self.last_line = next(self._text_lines, "\n")
