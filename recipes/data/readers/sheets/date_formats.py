"""Shows a date, a time or a duration as Excel does under a format such as `d mmm yyyy` or `[h]:mm`."""

from __future__ import annotations

import datetime
import re

from recipes.data.readers.sheets.format_tokens import literal

# Excel shows these in the way of its reader's country, which the file does not record.
_BY_COUNTRY = re.compile(r"mm-dd-yy|m/d/yy( h:mm)?|general|\[\$-(f800|f400|x-sys\w+)\].*", re.IGNORECASE)
_IS_UNKNOWN = re.compile(r"[abegp]|y|yyy|y{5,}|m{5,}|d{5,}", re.IGNORECASE)  # such as an era, or a month's initial
_NAMES = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}
_DAY_0 = datetime.datetime(1899, 12, 30)


def shown_time(value: datetime.date | datetime.time | datetime.timedelta, tokens: list[str]) -> str:
    """A format that depends on the reader's country or calendar gives the ISO form."""
    if isinstance(value, datetime.timedelta) and value < datetime.timedelta():
        return f"-{shown_time(-value, tokens)}"
    moment = _as_moment(value)
    if _BY_COUNTRY.fullmatch("".join(tokens)) or any(map(_IS_UNKNOWN.fullmatch, tokens)):
        return str(moment.date() if isinstance(value, datetime.date) and moment.time() == datetime.time() else value)
    if "0" not in tokens:  # which would show parts of a second
        moment = (moment + datetime.timedelta(milliseconds=500)).replace(microsecond=0)
    parts_of_a_second = iter(f"{moment.microsecond:06}")
    pieces = (
        next(parts_of_a_second, "0") if token == "0" else _piece(moment, tokens, at) for at, token in enumerate(tokens)
    )
    return "".join(pieces).strip()


def _as_moment(value: datetime.date | datetime.time | datetime.timedelta) -> datetime.datetime:
    if isinstance(value, datetime.datetime):
        return value
    if isinstance(value, datetime.timedelta):
        return _DAY_0 + value
    if isinstance(value, datetime.time):
        return datetime.datetime.combine(_DAY_0, value)
    return datetime.datetime.combine(value, datetime.time())


def _piece(moment: datetime.datetime, tokens: list[str], at: int) -> str:
    token = tokens[at].lower()
    if token in _NAMES:
        return moment.strftime(_NAMES[token])
    if token == "am/pm":
        return "AM" if moment.hour < 12 else "PM"
    if re.fullmatch(r"\[(h+|m+|s+)\]", token):  # a duration in that unit
        return str(int((moment - _DAY_0).total_seconds() // _SECONDS_IN[token[1]])).zfill(len(token) - 2)
    numbers = {
        "d": moment.day,
        "m": moment.minute if _is_minutes(tokens, at) else moment.month,
        "h": (moment.hour % 12 or 12) if "am/pm" in map(str.lower, tokens) else moment.hour,
        "s": moment.second,
    }
    if token[0] in numbers:
        return str(numbers[token[0]]).zfill(len(token))
    return literal(tokens[at])


def _is_minutes(tokens: list[str], at: int) -> bool:
    """`m` is the month, unless it follows the hours or precedes the seconds."""
    before, after = ("".join(_units_in(part)) for part in (tokens[:at], tokens[at + 1 :]))
    return before.endswith("h") or after.startswith("s")


def _units_in(tokens: list[str]) -> list[str]:
    return [token.strip("[]")[0].lower() for token in tokens if re.fullmatch(r"\[?[ymdhs]+\]?", token, re.IGNORECASE)]
