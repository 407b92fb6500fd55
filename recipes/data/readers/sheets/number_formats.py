"""Shows a value as Excel does under a format such as `#,##0.00`, `000-000` or `d mmm yyyy`.

The format's language is that of ECMA-376, part 1, 18.8.31. The one Python library for it, `ssf`, fails with today's
Babel, and needs packages under licences that this project cannot carry.
"""

from __future__ import annotations

import datetime
import functools
import operator
import re
from collections.abc import Sequence
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from typing import Any

from recipes.data.formats.cells import ShownNumber
from recipes.data.readers.sheets.date_formats import shown_time
from recipes.data.readers.sheets.format_tokens import literal, tokens_of

_PADDING = {"0": "0", "?": " ", "#": ""}  # what each placeholder shows where there is no digit for it
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?[\d.]+)\]")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)  # enough for any float


def shown(value: Any, number_format: str | None) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    sections = _sections(number_format or "General")
    if isinstance(value, str):
        return _text(value, sections[-1])
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return shown_time(value, sections[0])
    section, sign = _section_for(value, sections)
    text = _number(abs(value), section).strip()
    is_rounded_to_zero = not re.search("[1-9]", text)
    return ShownNumber.of(text if is_rounded_to_zero else sign + text, value)


@functools.lru_cache(256)
def _sections(number_format: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in tokens_of(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _text(value: str, tokens: list[str]) -> str:
    """`@` stands for the text. A format without it is for numbers, and leaves text alone."""
    value = value.replace("\r\n", "\n")
    if "@" not in tokens or not value:
        return value
    return "".join(value if token == "@" else literal(token) for token in tokens if not token.startswith("_"))


def _section_for(value: float, sections: Sequence[list[str]]) -> tuple[list[str], str]:
    """Return the section that applies, and the sign that it leaves to us.

    Without conditions of their own, the sections are for positive numbers, negative ones and zero.
    """
    sign = "-" if value < 0 else ""
    conditions = [_CONDITION.search("".join(section)) for section in sections]
    if any(conditions):
        for section, condition in zip(sections, conditions, strict=True):
            if not condition or _COMPARISONS.get(condition[1], operator.ne)(value, float(condition[2])):
                return section, sign
        return ["General"], sign
    numeric = [section for section in sections[:3] if "@" not in section] or [["General"]]
    if value < 0 and numeric[1:]:
        return numeric[1], ""
    return numeric[2] if value == 0 and numeric[2:] else numeric[0], sign


def _number(size: float, tokens: list[str]) -> str:
    general = str(size) if isinstance(size, int) else f"{size:.15g}"  # Excel keeps 15 digits
    places = [at for at, token in enumerate(tokens) if token in _PADDING]
    if not places:
        return "".join(general if token.lower() == "general" else literal(token) for token in tokens)
    value = Decimal(general).scaleb(2 * tokens.count("%"))
    if "/" in tokens[places[0] :] and re.search(r"[0#?]/[\d#?]", "".join(tokens)):
        return _fraction(Fraction(value), tokens)
    exponents = [at for at, token in enumerate(tokens) if token.upper() in ("E+", "E-")]
    if exponents:
        return _scientific(value, tokens[: exponents[0]], tokens[exponents[0]], tokens[exponents[0] + 1 :])
    return _decimal(value, tokens)


def _decimal(value: Decimal, tokens: list[str]) -> str:
    """A comma between placeholders groups the thousands. One after them divides by a thousand."""
    shape = "".join(token if token in (*_PADDING, ",", ".") else " " for token in tokens)
    value = value.scaleb(-3 * sum(map(len, re.findall(r"(?<=[0#?]),+(?![0#?,])", shape))))
    tokens = [
        token for at, token in enumerate(tokens) if token != "," or not shape[:at].rstrip(",").endswith((*_PADDING,))
    ]
    point = tokens.index(".") if "." in tokens else len(tokens)
    before, after = tokens[:point], tokens[point + 1 :]
    whole, _, decimals = f"{_rounded(value, _places_in(after)):f}".partition(".")
    whole = whole.lstrip("0")
    if re.search("[0#?],[0#?]", shape) and whole:
        whole = f"{int(whole):,}"
    after_point = _filled_from_left(after, decimals.rstrip("0"))
    return _filled(before, whole) + ("." if "." in tokens else "") + after_point


def _scientific(value: Decimal, mantissa: list[str], mark: str, of_exponent: list[str]) -> str:
    """With several places before the point, the exponent is a multiple of their number, as engineers write it."""
    point = mantissa.index(".") if "." in mantissa else len(mantissa)
    step = max(_places_in(mantissa[:point]), 1)
    exponent = value.adjusted() // step * step if value else 0
    if _rounded(value.scaleb(-exponent), _places_in(mantissa[point:])) >= 10**step:
        exponent += step
    sign = "-" if exponent < 0 else mark[1].replace("-", "")
    return _decimal(value.scaleb(-exponent), mantissa) + mark[0] + sign + _filled(of_exponent, str(abs(exponent)))


def _fraction(value: Fraction, tokens: list[str]) -> str:
    """The denominator is the one that the format names, or the best that has as many digits as it has places."""
    parts = re.fullmatch(r"(.*?)([0#?]+ )?[0#?]+/([\d#?]+)(.*)", "".join(map(literal, tokens)))
    assert parts
    before, has_whole, below, after = parts.groups()
    denominator = (
        int(below) if re.match(r"[1-9]\d*$", below) else value.limit_denominator(10 ** len(below) - 1).denominator
    )
    numerator = int(value * denominator + Fraction(1, 2))
    if not has_whole:
        return f"{before}{numerator}/{denominator}{after}"
    whole, rest = divmod(numerator, denominator)
    if not rest:
        return f"{before}{whole}{after}"
    return f"{before}{whole or ''} {rest}/{denominator}{after}"


def _filled(tokens: list[str], digits: str) -> str:
    """Put a whole number's digits into the placeholders, from the right. The first takes all that are left."""
    pieces, places_left = [], _places_in(tokens)
    for token in reversed(tokens):
        if token in _PADDING:
            places_left -= 1
            taken = digits[-1:] if places_left else digits
            digits = digits.removesuffix(taken)
            pieces.append(taken or _PADDING[token])
        else:
            pieces.append(literal(token))
    return "".join(reversed(pieces)) + digits


def _filled_from_left(tokens: list[str], digits: str) -> str:
    left = iter(digits)
    return "".join(next(left, _PADDING[token]) if token in _PADDING else literal(token) for token in tokens)


def _places_in(tokens: list[str]) -> int:
    return sum(token in _PADDING for token in tokens)


def _rounded(value: Decimal, places: int) -> Decimal:
    return value.quantize(Decimal(1).scaleb(-places), context=_ROUNDING)
