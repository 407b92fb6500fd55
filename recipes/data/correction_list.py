"""The list that `suspects` writes and `dataset.corrections` reads: its own columns, and the user's decisions in it.

The list passes through a spreadsheet, which may rewrite any cell that looks like a number or a date. So a line names
its row by a digest of the row's cells, and the copies of those cells in the list are only there for the user to read.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from recipes.core.config import DatasetConfig
from recipes.core.errors import UserError, did_you_mean, missing_path
from recipes.data.formats.cells import SheetError, Uncomputed, is_blank
from recipes.data.formats.columns import plain_name
from recipes.data.readers.source import Source
from recipes.system.permissions import keep_as_private_as

# These follow the data's own columns. Where the data has such a name already, ours gets a number, as in `reason_2`.
LIST_COLUMNS = ("source_row", "reason", "suggestion", "decision", "row_id")
KEEP = "keep"
DROP = "drop"
ACCEPT = "accept"
DECISIONS = (KEEP, DROP, ACCEPT)
SWAP = "swap chosen and rejected"  # the suggestion for a pair
HOW_TO_DECIDE = (
    f"Under decision, write {KEEP}, {DROP}, or {ACCEPT} to take the suggestion. "
    f"For a label of your own, write it under suggestion and {ACCEPT} it."
)

_KEY = "dataset.corrections"
_ROW_ID = re.compile(r"row-[0-9a-f]{16}")
# A spreadsheet saves the list in its own way, whatever kind of file the data is in.
_HOW_THE_LIST_IS_READ = {
    "encoding": "auto",
    "separator": "auto",
    "header": "auto",
    "quotes": True,
    "sheet": None,
    "documents": "auto",
    "format": "auto",
    "explode": None,
    "max_rows": None,
}
# A spreadsheet that opens a CSV file would turn these into numbers, dates or truth values, and save them changed.
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*+"
_WOULD_BE_CONVERTED = re.compile(rf"true|false|(?=.*\d)(?:[-+$€£()%.,:/\d et]|[ap]m|{_MONTH})++", re.IGNORECASE)
_PLAIN_INTEGER = re.compile(r"0|-?[1-9]\d{0,8}")
_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class ListedRow:
    """One line of the list."""

    row_id: str
    origin: str  # the line's place in the list
    reason: str
    suggestion: str
    decision: str  # one of `DECISIONS`, or "" if the user has made none
    cells: dict[str, Any]  # the line's copy of the row


def row_id_of(values: Mapping[Any, Any]) -> str:
    """Return the name of a row in the list. It depends on the filled cells alone, and not on where the row stands."""
    cells = sorted((str(name), str(value).strip()) for name, value in values.items() if not is_blank(value))
    return "row-" + xxhash.xxh3_64_hexdigest(ascii(cells).encode())


def protected_in_csv(suggestion: str) -> str:
    """Return the suggestion with a ' in front if a spreadsheet would change it, as it changes 007 to 7."""
    is_converted = _WOULD_BE_CONVERTED.fullmatch(suggestion) and not _PLAIN_INTEGER.fullmatch(suggestion)
    if is_converted:
        return "'" + suggestion
    return suggestion


def read_list(config: DatasetConfig) -> dict[str, ListedRow]:
    """Return the lines of the list that `dataset.corrections` names, by the id of their row."""
    assert config.corrections
    file = Path(config.corrections)
    if not file.exists():
        raise UserError(missing_path(_KEY, config.corrections))
    if not file.is_file():
        raise UserError(f"{_KEY}={file} is not a file. Name the list that `suspects` wrote.")
    keep_as_private_as([file])

    listed: dict[str, ListedRow] = {}
    for line in _lines_of(config):
        earlier = listed.get(line.row_id)
        if earlier is None or not earlier.decision:
            listed[line.row_id] = line
        elif line.decision and (line.decision, line.suggestion) != (earlier.decision, earlier.suggestion):
            raise UserError(f"{earlier.origin} and {line.origin} decide differently on one row. Delete one of them.")

    if not any(line.decision for line in listed.values()):
        raise UserError(f"{_KEY}={file} has no decision, so it would change nothing.\n{HOW_TO_DECIDE}")
    return listed


def edited_column(line: ListedRow, values: Mapping[Any, Any]) -> str | None:
    """Return a column in which the line's copy of the row seems to have been edited by hand, if there is one."""
    for name, value in values.items():
        copy = line.cells.get(str(name))
        if not isinstance(value, str | int | float) or copy is None:
            continue
        repeats_the_suggestion = line.decision == ACCEPT and _text_of(copy) == line.suggestion
        if not repeats_the_suggestion and not _may_be_same_cell(_text_of(value), _text_of(copy)):
            return str(name)
    return None


def _lines_of(config: DatasetConfig) -> Iterator[ListedRow]:
    """Yield the list's lines that name a row. Those that a filter hides in a sheet count too."""
    list_config = config.model_copy(update={"path": config.corrections, **_HOW_THE_LIST_IS_READ})
    for origin, values in Source(_KEY, list_config, keeps_every_row=True).rows():
        if isinstance(values, Exception):
            raise UserError(f"{origin}: {values}")
        if all(map(is_blank, values.values())):
            continue

        row_id = _own_cell(values, "row_id", origin)
        decision = _own_cell(values, "decision", origin).lower()
        suggestion = _own_cell(values, "suggestion", origin)
        if decision and decision not in DECISIONS:
            hint = did_you_mean(decision, DECISIONS)
            raise UserError(f"{origin}: {decision[:60]} is not a decision.{hint}\n{HOW_TO_DECIDE}")
        if decision == ACCEPT and not suggestion:
            raise UserError(f"{origin} has no suggestion to {ACCEPT}. Write the right reply there, or {DROP} the row.")

        if _ROW_ID.fullmatch(row_id):
            cells = {str(name): value for name, value in values.items()}
            yield ListedRow(row_id, origin, _own_cell(values, "reason", origin), suggestion, decision, cells)
        elif decision:
            raise UserError(
                f"{origin} has lost its row_id, which says what row is meant. Put it back, or delete the line."
            )


def _own_cell(values: Mapping[Any, Any], column: str, origin: str) -> str:
    """Return the text in one of `LIST_COLUMNS`. If the data has a column of that name too, ours is the later one."""
    pattern = re.compile(rf"{plain_name(column)}\d*")
    names = [name for name in values if pattern.fullmatch(plain_name(name))]
    if not names:
        if column == "reason":  # it is only for the user to read
            return ""
        raise UserError(
            f"{origin} has no column {column}. {_KEY} takes a list that `suspects` wrote, with its columns."
        )

    value = values[names[-1]]
    if isinstance(value, SheetError | Uncomputed):
        raise UserError(f"{origin}: {names[-1]} is a formula without a usable value. Write it as text.")
    return _text_of(value)


def _text_of(value: Any) -> str:
    """Return a cell as text, without the ' that was put before it to keep a spreadsheet from changing or running it."""
    if is_blank(value):
        return ""
    text = str(value).strip()
    rest = text.removeprefix("'").lstrip()
    if rest.startswith(_FORMULA_STARTS) or _WOULD_BE_CONVERTED.fullmatch(rest):
        return rest
    return text


def _may_be_same_cell(original: str, copy: str) -> bool:
    """Return whether two cells differ no more than a spreadsheet's saving explains.

    It rounds numbers, respells dates and truth values, and may lose the characters that its encoding lacks.
    """
    try:
        return math.isclose(float(original), float(copy), rel_tol=1e-3) or original == copy
    except ValueError:
        may_be_a_date = _WOULD_BE_CONVERTED.fullmatch(original) and _WOULD_BE_CONVERTED.fullmatch(copy)
        has_lost_characters = copy.count("?") > original.count("?")
    if has_lost_characters or (may_be_a_date and not original.isalpha()):
        return True
    return original.lower().split() == copy.lower().split()
