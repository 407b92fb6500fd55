"""CSV and its kin. Every cell stays text."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

from recipes.core.errors import UserError
from recipes.data.examples import PartlyRead
from recipes.data.limits import MAX_CHARACTERS, TooLong
from recipes.data.readers.data_file import DataFile, Records
from recipes.data.readers.tables import TITLE_LINES, Line, SeveralLines, filled, known_header, table_rows

_DECLARED = re.compile(r'\A"?sep=(.)"?\n')  # a line that some programs write for Excel
_OTHER_SEPARATORS = (",", ";", "|")  # that a file named .tsv may have in place of tabs
_SAMPLE = 30_000  # characters that the separator is found in
_SHORT_TITLE_LINES = 5
_LINES_TRIED = 20_000
_PIECE = MAX_CHARACTERS + 2  # over the limit, even if the last is the line's end
_SHEET_ERRORS = frozenset(("#N/A", "#REF!", "#DIV/0!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!"))


def has_header(file: DataFile) -> bool:
    """Whether a file of any name begins as a table of several columns that we know."""
    if isinstance(file.config.header, list):
        return True
    _, (width, *widths) = _by_known_header(file, within=_SHORT_TITLE_LINES)
    return width > 1 and 2 * widths.count(width) >= len(widths)  # prose may have such a line too


def read_delimited(file: DataFile) -> Records:
    separator = _separator(file)
    header = next((line for line in file.text_head.split("\n") if separator in line and not _DECLARED.match(line)), "")
    dialect = {"delimiter": separator, "skipinitialspace": header.count(separator) == header.count(f"{separator} ") > 0}
    # Programs often write TSV without quoting, and a cell may then begin with a quote of its own.
    unquoted = dialect | {"quoting": csv.QUOTE_NONE}
    may_be_unquoted = file.config.quotes == "auto" and separator == "\t" and _uneven_lines(file, unquoted) == 0
    if file.config.quotes is False or (may_be_unquoted and _uneven_lines(file, dialect) > 0):
        dialect = unquoted
    lines = _lines(file.lines(_PIECE), dialect, goes_on=file.config.skip_broken)
    lines = _doubting_quotes(lines, file) if may_be_unquoted else lines
    yield from table_rows(_noting_sheet_errors(lines, file), file, "line")


def _separator(file: DataFile) -> str:
    """Return the separator that parts a known header, or else the one that CleverCSV finds most consistent.

    No detector can do without the header: each takes the commas in cells such as `a, b, c` for the separator.
    TSV leaves such commas unquoted, so a TSV file whose first line has no other separator keeps the tab.
    """
    if file.config.separator != "auto":
        if file.config.separator in ("tab", r"\t"):
            return "\t"
        return file.config.separator
    separator, widths = _by_known_header(file, within=TITLE_LINES)
    if widths[0]:
        return separator
    first_line = file.text_head.lstrip().partition("\n")[0]
    if _is_tsv(file) and not any(other in first_line for other in _OTHER_SEPARATORS):
        return "\t"
    from clevercsv.consistency import ConsistencyDetector
    from clevercsv.dialect import SimpleDialect

    dialects = [SimpleDialect(one, quotechar='"', escapechar="") for one in _separators_for(file)]
    scores = ConsistencyDetector(skip=False).compute_consistency_scores(
        file.text_head[:_SAMPLE].replace("\0", ""), dialects
    )
    return max(dialects, key=lambda dialect: scores[dialect].Q).delimiter


def _is_tsv(file: DataFile) -> bool:
    return file.path.suffix.lower() == ".tsv"


def _separators_for(file: DataFile) -> list[str]:
    """Return the separators to try. The first is taken for a table of one column."""
    if _is_tsv(file):
        return ["\t", *_OTHER_SEPARATORS]
    return [",", "\t", ";", "|"]


def _by_known_header(file: DataFile, within: int) -> tuple[str, list[int]]:
    """Return the separator that gives the widest header of known names, and the first lines' widths from there on.

    The widths are [0] if no separator gives one.
    """
    widths = {}
    for separator in _separators_for(file):
        lines = _lines(io.StringIO(file.text_head.rstrip("\n")), {"delimiter": separator, "skipinitialspace": True})
        first = list(itertools.islice(filled(lines), TITLE_LINES))
        index = known_header(first[:within], file)
        from_header = [] if index is None else first[index:]
        widths[separator] = [len(cells) if isinstance(cells, list) else 0 for _, cells in from_header] or [0]
    return max(widths.items(), key=lambda item: item[1][0])


def _noting_sheet_errors(lines: Iterator[Line], file: DataFile) -> Iterator[Line]:
    """A CSV file does not tell a failed formula from text that spells its error, so this is only a warning."""
    for number, cells in lines:
        yield number, cells
        if isinstance(cells, list) and (errors := _SHEET_ERRORS.intersection(cells)):
            file.note(
                f"line {number} has {min(errors)}, which a spreadsheet shows for a failed formula", is_warning=True
            )
            break
    yield from lines


def _doubting_quotes(lines: Iterator[Line], file: DataFile) -> Iterator[Line]:
    """Two stray quotes join the rows between them into what looks like one."""
    for number, cells in lines:
        text = "\t".join(cells) if isinstance(cells, list) else ""
        parts = text.split("\n")
        if parts[1:] and isinstance(cells, list) and {part.count("\t") for part in parts} == {len(cells) - 1} != {0}:
            raise UserError(
                f"{file}, line {number}: a quote opens a cell there, and another closes it on line "
                f"{number + len(parts) - 1}, but each of those lines could be a row. Say which is meant:\n"
                "  dataset.quotes=false  quotes are part of the text, and each line is a row\n"
                "  dataset.quotes=true  they enclose one cell of several lines"
            )
        yield number, cells


def _uneven_lines(file: DataFile, dialect: dict[str, Any]) -> int:
    """How many of the first lines are broken, or differ in width from the first that has several cells."""
    lines = itertools.islice(filled(_lines(file.lines(_PIECE), dialect)), _LINES_TRIED)
    widths = [len(cells) if isinstance(cells, list) else 0 for _, cells in lines]
    widths = list(itertools.dropwhile(lambda width: width == 1, widths))
    return sum(width != widths[0] or width == 0 for width in widths)


def _lines(text: Iterator[str], dialect: dict[str, Any], *, goes_on: bool = False) -> Iterator[Line]:
    """Unless it `goes_on`, a row that is too long is the last: its end may be gigabytes away."""
    csv.field_size_limit(max(csv.field_size_limit(), _PIECE))
    fed = _Feed(text)
    reader = csv.reader(fed, strict=True, **dialect)
    while True:
        number, fed.size = fed.lines + 1, 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except TooLong as error:
            yield number, error
            if not goes_on:
                return
            fed.finish_line()
        except csv.Error as error:
            problem, fix = f"it is not valid CSV: {error}.", 'Quote such a cell, and write its " as "".'
            if fed.lines > number:
                yield number, SeveralLines(f"{problem} Lines {number} to {fed.lines} were taken for one row. {fix}")
            else:
                yield number, PartlyRead(f"{problem} {fix}", {"line": fed.last.rstrip("\n")})
        else:
            is_declaration = number == 1 and cells[:1] in (["sep="], [f"sep={dialect['delimiter']}"])
            yield number, [] if is_declaration else cells


class _Feed(Iterator[str]):
    """Hands `csv` its lines, and stops it in a row that is too long. Its own limit is on a cell."""

    def __init__(self, text: Iterator[str]) -> None:
        self._text, self.last = text, ""
        self.lines = self.size = 0  # so far, and of the current row

    def __next__(self) -> str:
        self.last = line = next(self._text)
        self.lines += 1
        self.size += len(line)
        if self.size - line.endswith("\n") > MAX_CHARACTERS:
            raise TooLong
        return line

    def finish_line(self) -> None:
        while not self.last.endswith("\n"):
            self.last = next(self._text, "\n")
