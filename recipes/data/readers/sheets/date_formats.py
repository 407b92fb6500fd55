"""Formats a date, a time or a duration as Excel does under a format such as `d mmm yyyy` or `[h]:mm`."""

from __future__ import annotations

import datetime
import re

from recipes.data.readers.sheets.format_tokens import literal_text

TimeValue = datetime.date | datetime.time | datetime.timedelta

# Excel shows these formats in the way of its user's country, which the file does not record.
_LOCALE_FORMAT = re.compile(r"mm-dd-yy|m/d/yy( h:mm)?|general|\[\$-(f800|f400|x-sys\w+)\].*", re.IGNORECASE)
_UNSUPPORTED_TOKEN = re.compile(
    r"[abegp]|y|yyy|y{5,}|m{5,}|d{5,}", re.IGNORECASE
)  # such as an era or a month's initial
_STRFTIME_CODES = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}
_SECONDS_PER_UNIT = {"h": 3600, "m": 60, "s": 1}
_EXCEL_EPOCH = datetime.datetime(1899, 12, 30)


def format_time(value: TimeValue, tokens: list[str]) -> str:
    """Return the text that Excel shows for a date, a time or a duration under the format with these tokens.

    A format that depends on the user's country or calendar gives the ISO form.
    """
    if isinstance(value, datetime.timedelta) and value < datetime.timedelta():
        return f"-{format_time(-value, tokens)}"

    moment = _as_datetime(value)
    if _LOCALE_FORMAT.fullmatch("".join(tokens)) or any(_UNSUPPORTED_TOKEN.fullmatch(token) for token in tokens):
        if isinstance(value, datetime.date) and moment.time() == datetime.time():
            return str(moment.date())
        return str(value)

    # Each `0` shows one decimal of the seconds. Without any, round to the nearest second.
    if "0" not in tokens:
        moment = (moment + datetime.timedelta(milliseconds=500)).replace(microsecond=0)
    decimals = iter(f"{moment.microsecond:06}")

    pieces = []
    for index, token in enumerate(tokens):
        if token == "0":
            pieces.append(next(decimals, "0"))
        else:
            pieces.append(_format_token(moment, tokens, index))
    return "".join(pieces).strip()


def _as_datetime(value: TimeValue) -> datetime.datetime:
    """Return a value as a datetime. A time of day and a duration are counted from Excel's day 0."""
    if isinstance(value, datetime.datetime):
        return value
    if isinstance(value, datetime.timedelta):
        return _EXCEL_EPOCH + value
    if isinstance(value, datetime.time):
        return datetime.datetime.combine(_EXCEL_EPOCH, value)
    return datetime.datetime.combine(value, datetime.time())


def _format_token(moment: datetime.datetime, tokens: list[str], index: int) -> str:
    """Return the text that the format's token at `index` shows of `moment`, such as "Jan" for `mmm`."""
    token = tokens[index].lower()
    if token in _STRFTIME_CODES:
        return moment.strftime(_STRFTIME_CODES[token])
    if token == "am/pm":
        return "AM" if moment.hour < 12 else "PM"
    if re.fullmatch(r"\[(h+|m+|s+)\]", token):  # the whole duration in that unit
        elapsed = (moment - _EXCEL_EPOCH).total_seconds() // _SECONDS_PER_UNIT[token[1]]
        return str(int(elapsed)).zfill(len(token) - 2)

    unit = token[0]
    if unit == "d":
        number = moment.day
    elif unit == "m" and _means_minutes(tokens, index):
        number = moment.minute
    elif unit == "m":
        number = moment.month
    elif unit == "h" and any(other.lower() == "am/pm" for other in tokens):
        number = moment.hour % 12 or 12
    elif unit == "h":
        number = moment.hour
    elif unit == "s":
        number = moment.second
    else:
        return literal_text(tokens[index])
    return str(number).zfill(len(token))


def _means_minutes(tokens: list[str], index: int) -> bool:
    """Return whether the `m` token at `index` is minutes and not the month: it follows hours or precedes seconds."""
    return _unit_letters(tokens[:index]).endswith("h") or _unit_letters(tokens[index + 1 :]).startswith("s")


def _unit_letters(tokens: list[str]) -> str:
    """Return one letter for each token that is a unit of time, in order: "hms" for the tokens of `[h]:mm:ss`."""
    units = [token for token in tokens if re.fullmatch(r"\[?[ymdhs]+\]?", token, re.IGNORECASE)]
    return "".join(unit.strip("[]")[0].lower() for unit in units)
