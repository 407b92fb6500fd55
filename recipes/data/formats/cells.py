"""One value of a row together with its place there, and the ways to read it: as text, a list, a number or a verdict.

A verdict is a value that marks a reply as good or bad, such as yes, 0 or thumbs_down.
"""

from __future__ import annotations

import ast
import datetime
import decimal
import functools
import json
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from recipes.data.examples import BrokenRow, Remark, Remarks
from recipes.data.limits import TooDeep, check_limits

_OPENS_AS_JSON = re.compile(r"\s*[\[{]")
_NUMBER_BY_WORD = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_GOOD = "true yes 1 1.0 +1 good desirable up thumbs_up 👍 like approved accepted correct pass"
_BAD = "false no 0 0.0 -1 -1.0 bad undesirable down thumbs_down 👎 dislike rejected incorrect wrong fail"
_VERDICTS = dict.fromkeys(_GOOD.split(), True) | dict.fromkeys(_BAD.split(), False)
_MAX_VERDICT_LENGTH = 20


class Uncomputed(str):
    """A placeholder for a spreadsheet's formula whose value was never stored."""


class SheetError(str):
    """What a spreadsheet shows where a formula has failed, such as #N/A."""


class ShownNumber(str):
    """A spreadsheet's number as its format shows it, such as $1,200.00. `number` holds the value behind the text."""

    number: float

    @classmethod
    def of(cls, text: str, number: float) -> ShownNumber:
        """Return the displayed `text` with `number` attached."""
        shown = cls(text)
        shown.number = number
        return shown


@dataclass(slots=True)
class Cell:
    """A value from a row. It knows its column and its path inside that column, so that messages can name the place."""

    value: Any
    column: str
    remarks: Remarks  # the row's notes and warnings, which all its cells share
    path: str = ""  # within the column, such as "[2].content"

    def __post_init__(self) -> None:
        """Turn an array into a list, and refuse a spreadsheet's formula that has no usable value."""
        if type(self.value) is str:  # by far the commonest case
            return
        if hasattr(self.value, "tolist"):  # a plugin or a data frame may hold arrays
            self.value = self.value.tolist()
        if isinstance(self.value, Uncomputed):
            fix = "Open the file in Excel or LibreOffice and save it, which stores the values."
            raise self.error("is a formula without a stored value", fix)
        if isinstance(self.value, SheetError):
            raise self.error(f"is the spreadsheet's error {self.value}", "Mend its formula.")

    def with_value(self, value: Any, step: str = "") -> Cell:
        """Return a cell of the same column that holds `value`. `step`, such as "[0]", is added to its path."""
        return Cell(value, self.column, self.remarks, self.path + step)

    def at(self, *keys: str) -> Cell:
        """Return the cell under the first of `keys` that this object fills, spelt in snake case or in camel case.

        The result holds None if no key is filled, or if this cell holds no object.
        """
        if isinstance(self.value, Mapping):
            for key in _with_camel_case(keys):
                if self.value.get(key) is not None:
                    return self.with_value(self.value[key], f".{key}")
        return self.with_value(None, f".{keys[0]}")

    def error(self, problem: str, fix: str = "Mend it there.") -> BrokenRow:
        """Return an error that names this cell's place, then the problem, then the fix."""
        return BrokenRow(f"{self.column}{self.path} {problem}. {fix}")

    def note(self, text: str, *, is_warning: bool = False) -> None:
        """Add a note or a warning about this cell's column to the row's remarks."""
        self.remarks.append(Remark(f"{self.column} {text}", is_warning))

    @property
    def is_blank(self) -> bool:
        """Whether the value is None, NaN, only white space, or an empty list or object."""
        return is_blank(self.value)

    def text(self) -> str:
        """Return the value as text to train on. None and NaN give "", and a list or an object gives its JSON."""
        value = self.value
        if isinstance(value, bytes):  # some programs store text in Parquet as bytes
            value = value.decode(errors="surrogateescape")
        if isinstance(value, str):
            if not value.isascii():
                self._check_encodable(value)
            return value

        if value is None or _is_nan(value):
            return ""
        if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
            return str(value)
        if isinstance(value, Mapping | list | tuple):
            self.note("holds lists or objects, which are trained as their JSON text", is_warning=True)
        return self.json()

    def json(self) -> str:
        """Return the value as JSON text, or raise `BrokenRow` if JSON cannot hold it."""
        try:
            text = json.dumps(self.value, ensure_ascii=False)
        except (TypeError, ValueError):
            raise self.error("holds something that is neither text nor JSON") from None
        self._check_encodable(text)
        return text

    def decoded(self) -> Cell:
        """Return a cell with the list or object that this cell's text spells. A cell without text is returned as is.

        A CSV cell holds a list or an object as JSON, or as Python prints it.
        """
        if not isinstance(self.value, str):
            return self
        value = parse_list_or_object(self.text())
        if value is None and self.value.strip() not in ("", "null", "None"):
            raise self.error("is text, where a list or an object in JSON is expected")
        return self.with_value(value)

    def items(self) -> list[Cell]:
        """Return a cell for each item of this cell's list. A lone value counts as a list of one, a blank as empty."""
        value = self.decoded().value
        if isinstance(value, list | tuple):
            return [self.with_value(item, f"[{index}]") for index, item in enumerate(value)]
        if is_blank(value):
            return []
        return [self.with_value(value)]

    def number(self) -> float | None:
        """Return the value as a number, or None if it is not one. True and yes give 1; false and no give 0."""
        try:
            word = str(self.value).strip().lower()
            if word in _NUMBER_BY_WORD:
                return _NUMBER_BY_WORD[word]
            number = float(word)
        except ValueError:
            return None
        if math.isnan(number):
            return None
        return number

    def verdict(self) -> bool:
        """Return whether the value marks its row's reply as good. Raise `BrokenRow` if it is neither good nor bad."""
        verdict = verdict_in(self.value)
        if verdict is None:
            raise self.error(
                "is neither good nor bad", "Write true or false, 1 or 0, yes or no, good or bad, or up or down."
            )
        return verdict

    def _check_encodable(self, text: str) -> None:
        """Raise `BrokenRow` if the text cannot be encoded as UTF-8."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            if "\udc80" <= text[error.start] <= "\udcff":  # a file's undecodable bytes arrive as these surrogates
                fix = "Mend it there, or name the file's encoding with dataset.encoding."
                raise self.error("holds bytes that the file's encoding lacks", fix) from None
            raise self.error("holds half of a Unicode surrogate pair") from None


def is_blank(value: Any) -> bool:
    """Return whether a value is None, NaN, only white space, or an empty list or object."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | tuple | dict):
        return not value
    return value is None or _is_nan(value)


def verdict_in(value: Any) -> bool | None:
    """Return True if a value marks a reply as good, False if it marks one as bad, and None if it is no such mark."""
    if not isinstance(value, str | int | float) or len(str(value)) > _MAX_VERDICT_LENGTH:
        return None
    return _VERDICTS.get(str(value).strip().lower().replace(" ", "_"))


def parse_list_or_object(text: str) -> Any:
    """Return the list or object that the text spells in JSON or in Python, or None if it spells neither."""
    if not _OPENS_AS_JSON.match(text):
        return None
    try:
        try:
            value = json.loads(text, strict=False)
        except ValueError:
            with warnings.catch_warnings(action="ignore"):  # Python warns of backslash escapes that it does not know
                value = ast.literal_eval(text.strip())
        check_limits({"": value})
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, TooDeep):
        return None
    return value


def snake_case(key: object) -> str:
    """Return a key in snake case: `toolCalls`, `Tool Calls` and `tool-calls` all give `tool_calls`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", str(key).strip()).lower()


@functools.lru_cache(1024)
def _with_camel_case(keys: tuple[str, ...]) -> tuple[str, ...]:
    """Return the snake-case `keys` followed by their camel-case spellings, without duplicates."""
    camel_case = (re.sub(r"_([a-z])", lambda match: match[1].upper(), key) for key in keys)
    return tuple(dict.fromkeys((*keys, *camel_case)))


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)  # pandas writes NaN for an empty cell
