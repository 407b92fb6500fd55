"""A value in a row, with its place there, and the ways to take it: as text, as a list, as a yes or no."""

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
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_GOOD = "true yes 1 1.0 +1 good desirable up thumbs_up 👍 like approved accepted correct pass"
_BAD = "false no 0 0.0 -1 -1.0 bad undesirable down thumbs_down 👎 dislike rejected incorrect wrong fail"
_VERDICTS = dict.fromkeys(_GOOD.split(), True) | dict.fromkeys(_BAD.split(), False)
_LONGEST_VERDICT = 20


class Uncomputed(str):
    """Stands for a spreadsheet's formula whose value was never stored."""


class SheetError(str):
    """What a spreadsheet shows where a formula has failed, such as #N/A."""


class ShownNumber(str):
    """A spreadsheet's number as its format shows it, such as $1,200.00."""

    number: float

    @classmethod
    def of(cls, text: str, number: float) -> ShownNumber:
        shown = cls(text)
        shown.number = number
        return shown


@dataclass(slots=True)
class Cell:
    value: Any
    column: str
    remarks: Remarks
    path: str = ""  # within the column, such as "[2].content"

    def __post_init__(self) -> None:
        if type(self.value) is str:  # by far the commonest
            return
        if hasattr(self.value, "tolist"):  # a plugin or a data frame may hold arrays
            self.value = self.value.tolist()
        if isinstance(self.value, Uncomputed):
            fix = "Open the file in Excel or LibreOffice and save it, which stores the values."
            raise self.broken("is a formula without a stored value", fix)
        if isinstance(self.value, SheetError):
            raise self.broken(f"is the spreadsheet's error {self.value}", "Mend its formula.")

    def holding(self, value: Any, step: str = "") -> Cell:
        return Cell(value, self.column, self.remarks, self.path + step)

    def at(self, *keys: str) -> Cell:
        """What an object has under the first of these keys that it fills, in snake case or in camel case."""
        if isinstance(self.value, Mapping):
            for key in _spellings(keys):
                if self.value.get(key) is not None:
                    return self.holding(self.value[key], f".{key}")
        return self.holding(None, f".{keys[0]}")

    def broken(self, problem: str, fix: str = "Mend it there.") -> BrokenRow:
        return BrokenRow(f"{self.column}{self.path} {problem}. {fix}")

    def note(self, text: str, *, is_warning: bool = False) -> None:
        self.remarks.append(Remark(f"{self.column} {text}", is_warning))

    @property
    def is_blank(self) -> bool:
        return is_blank(self.value)

    def text(self) -> str:
        value = self.value
        if isinstance(value, bytes):  # as some programs store text in Parquet
            value = value.decode(errors="surrogateescape")
        if isinstance(value, str):
            return value if value.isascii() else self._encodable(value)
        if value is None or _is_nan(value):
            return ""
        if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
            return str(value)
        if isinstance(value, Mapping | list | tuple):
            self.note("holds lists or objects, which are trained as their JSON text", is_warning=True)
        return self.json()

    def json(self) -> str:
        try:
            return self._encodable(json.dumps(self.value, ensure_ascii=False))
        except (TypeError, ValueError):
            raise self.broken("holds something that is neither text nor JSON") from None

    def decoded(self) -> Cell:
        """A CSV cell holds a list or an object as JSON, or as Python prints it."""
        if not isinstance(self.value, str):
            return self
        if (value := parsed(self.text())) is None and self.value.strip() not in ("", "null", "None"):
            raise self.broken("is text, where a list or an object in JSON is expected")
        return self.holding(value)

    def items(self) -> list[Cell]:
        """The items of a list. A lone value is a list of one."""
        value = self.decoded().value
        if isinstance(value, list | tuple):
            return [self.holding(item, f"[{index}]") for index, item in enumerate(value)]
        return [] if is_blank(value) else [self.holding(value)]

    def number(self) -> float | None:
        """True is 1 and false is 0, however they are spelt. None for what is no number."""
        try:
            number = _TRUTH[word] if (word := str(self.value).strip().lower()) in _TRUTH else float(word)
        except ValueError:
            return None
        return None if math.isnan(number) else number

    def verdict(self) -> bool:
        """Whether it marks its row's reply as good."""
        verdict = verdict_in(self.value)
        if verdict is None:
            raise self.broken(
                "is neither good nor bad", "Write true or false, 1 or 0, yes or no, good or bad, or up or down."
            )
        return verdict

    def _encodable(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            if "\udc80" <= text[error.start] <= "\udcff":  # how a file's undecodable bytes arrive
                fix = "Mend it there, or name the file's encoding with dataset.encoding."
                raise self.broken("holds bytes that the file's encoding lacks", fix) from None
            raise self.broken("holds half of a Unicode surrogate pair") from None
        return text


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or _is_nan(value) or (isinstance(value, list | tuple | dict) and not value)


def verdict_in(value: Any) -> bool | None:
    """Whether a value marks a reply as good or as bad. None if it is no such mark."""
    if not isinstance(value, str | int | float) or len(str(value)) > _LONGEST_VERDICT:
        return None
    return _VERDICTS.get(str(value).strip().lower().replace(" ", "_"))


def parsed(text: str) -> Any:
    """The list or object that the text spells, or None."""
    if not _OPENS_AS_JSON.match(text):
        return None
    try:
        try:
            value = json.loads(text, strict=False)
        except ValueError:
            with warnings.catch_warnings(action="ignore"):  # of backslashes that Python does not know
                value = ast.literal_eval(text.strip())
        check_limits({"": value})
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, TooDeep):
        return None
    return value


def snake_case(key: object) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", str(key).strip()).lower()


@functools.lru_cache(1024)
def _spellings(keys: tuple[str, ...]) -> tuple[str, ...]:
    camel_case = (re.sub(r"_([a-z])", lambda match: match[1].upper(), key) for key in keys)
    return tuple(dict.fromkeys((*keys, *camel_case)))


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)  # pandas writes NaN for an empty cell
