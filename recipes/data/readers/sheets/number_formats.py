"""Formats a cell's value as Excel does under a format such as `#,##0.00`, `000-000` or `d mmm yyyy`.

A format has sections, separated by `;`, and each section is a list of tokens. `0`, `#` and `?` are placeholders for
digits. The language is that of ECMA-376, part 1, 18.8.31. The one Python library for it, `ssf`, fails with today's
Babel, and needs packages under licences that this project cannot carry.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Sequence
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from typing import Any

from recipes.data.formats.cells import ShownNumber
from recipes.data.readers.sheets.date_formats import TimeValue, format_time
from recipes.data.readers.sheets.format_tokens import literal_text, tokenize_format

_PLACEHOLDERS = {"0": "0", "?": " ", "#": ""}  # each with what it shows where there is no digit for it
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?[\d.]+)\]")
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)  # enough digits for any float


def format_cell(value: Any, number_format: str | None) -> str:
    """Return the text that Excel shows for a cell's value under a number format.

    A number gives a `ShownNumber`, which is a string that also keeps the value.
    """
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()

    sections = _split_sections(number_format or "General")
    if isinstance(value, str):
        return _format_text(value, sections[-1])
    if isinstance(value, TimeValue):
        return format_time(value, sections[0])

    section, needs_sign = _choose_section(value, sections)
    text = _format_magnitude(abs(value), section).strip()
    if value < 0 and needs_sign and re.search("[1-9]", text):  # a number that is rounded to zero has no sign
        text = f"-{text}"
    return ShownNumber.of(text, value)


@functools.lru_cache(256)
def _split_sections(number_format: str) -> list[list[str]]:
    """Split an Excel format at each `;`, and return the tokens of each section."""
    sections: list[list[str]] = [[]]
    for token in tokenize_format(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _format_text(text: str, tokens: list[str]) -> str:
    """Return a text cell under a format, in which `@` stands for the text.

    A format without `@` is for numbers, and leaves text alone.
    """
    text = text.replace("\r\n", "\n")
    if "@" not in tokens or not text:
        return text

    pieces = []
    for token in tokens:
        if token == "@":
            pieces.append(text)
        elif not token.startswith("_"):  # `_x` only leaves a gap, for alignment
            pieces.append(literal_text(token))
    return "".join(pieces)


def _choose_section(value: float, sections: Sequence[list[str]]) -> tuple[list[str], bool]:
    """Return the section of a format that applies to a number, and whether a negative number still needs its sign.

    Sections may have conditions such as `[<100]`. Without any, they are for positive numbers, negative numbers and
    zero, in that order, and the section for negative numbers writes its own sign.
    """
    conditions = [_CONDITION.search("".join(section)) for section in sections]
    if any(conditions):
        for section, condition in zip(sections, conditions, strict=True):
            if condition is None:
                return section, True
            comparison, threshold = condition.groups()
            if _COMPARISONS[comparison](value, float(threshold)):
                return section, True
        return ["General"], True

    numeric_sections = [section for section in sections[:3] if "@" not in section]
    if not numeric_sections:
        return ["General"], True
    if value < 0 and len(numeric_sections) > 1:
        return numeric_sections[1], False
    if value == 0 and len(numeric_sections) > 2:
        return numeric_sections[2], True
    return numeric_sections[0], True


def _format_magnitude(magnitude: float, tokens: list[str]) -> str:
    """Format a number that is not negative under one section: as General, a fraction, scientific or a decimal."""
    general = str(magnitude) if isinstance(magnitude, int) else f"{magnitude:.15g}"  # Excel keeps 15 digits
    placeholder_indexes = [index for index, token in enumerate(tokens) if token in _PLACEHOLDERS]
    if not placeholder_indexes:
        return _format_without_placeholders(general, tokens)

    value = Decimal(general).scaleb(2 * tokens.count("%"))  # each % multiplies by 100
    if "/" in tokens[placeholder_indexes[0] :] and re.search(r"[0#?]/[\d#?]", "".join(tokens)):
        return _format_fraction(Fraction(value), tokens)
    for index, token in enumerate(tokens):
        if token.upper() in ("E+", "E-"):
            return _format_scientific(value, tokens[:index], token, tokens[index + 1 :])
    return _format_decimal(value, tokens)


def _format_without_placeholders(number_text: str, tokens: list[str]) -> str:
    """Return the text of a section that has no digit placeholders, with the number wherever it says `General`."""
    pieces = []
    for token in tokens:
        if token.lower() == "general":
            pieces.append(number_text)
        else:
            pieces.append(literal_text(token))
    return "".join(pieces)


def _format_decimal(value: Decimal, tokens: list[str]) -> str:
    """Format a number under a section such as `#,##0.00`.

    A comma between placeholders groups the thousands. Each comma after the placeholders divides by a thousand.
    """
    shape = ""  # one character for each token: a placeholder, a comma, a point, or a space for any other token
    shown_tokens = []
    for token in tokens:
        is_thousands_comma = token == "," and shape.rstrip(",")[-1:] in _PLACEHOLDERS
        if not is_thousands_comma:
            shown_tokens.append(token)
        if token in _PLACEHOLDERS or token in (",", "."):
            shape += token
        else:
            shape += " "

    scaling_commas = "".join(re.findall(r"(?<=[0#?]),+(?![0#?,])", shape))
    value = value.scaleb(-3 * len(scaling_commas))

    whole_tokens, decimal_tokens = _split_at_point(shown_tokens)
    rounded = _round_half_up(value, _count_placeholders(decimal_tokens))
    whole_digits, _, decimal_digits = f"{rounded:f}".partition(".")
    whole_digits = whole_digits.lstrip("0")
    if whole_digits and re.search("[0#?],[0#?]", shape):
        whole_digits = f"{int(whole_digits):,}"

    text = _fill_from_right(whole_tokens, whole_digits)
    if "." in shown_tokens:
        text += "." + _fill_from_left(decimal_tokens, decimal_digits.rstrip("0"))
    return text


def _format_scientific(value: Decimal, mantissa_tokens: list[str], e_token: str, exponent_tokens: list[str]) -> str:
    """Format a number under a section such as `0.00E+00`, given the tokens before and after its `E+` or `E-`.

    With several placeholders before the point, the exponent is a multiple of their count, as engineers write it.
    """
    whole_tokens, decimal_tokens = _split_at_point(mantissa_tokens)
    step = max(_count_placeholders(whole_tokens), 1)
    exponent = 0
    if value:
        exponent = value.adjusted() // step * step
    if _round_half_up(value.scaleb(-exponent), _count_placeholders(decimal_tokens)) >= 10**step:
        exponent += step  # rounding has added a digit, as when 9.99 becomes 10.0

    if exponent < 0:
        sign = "-"
    elif e_token.endswith("+"):
        sign = "+"
    else:
        sign = ""
    mantissa = _format_decimal(value.scaleb(-exponent), mantissa_tokens)
    return mantissa + e_token[0] + sign + _fill_from_right(exponent_tokens, str(abs(exponent)))


def _format_fraction(value: Fraction, tokens: list[str]) -> str:
    """Format a number under a section such as `# ?/?` or `?/8`.

    The denominator is the one that the format names, or else the best one that fits the format's placeholders.
    """
    format_text = "".join(literal_text(token) for token in tokens)
    parts = re.fullmatch(r"(.*?)([0#?]+ )?[0#?]+/([\d#?]+)(.*)", format_text)
    assert parts
    prefix, whole_format, denominator_format, suffix = parts.groups()

    if re.match(r"[1-9]\d*$", denominator_format):
        denominator = int(denominator_format)
    else:
        denominator = value.limit_denominator(10 ** len(denominator_format) - 1).denominator
    numerator = int(value * denominator + Fraction(1, 2))
    if not whole_format:
        return f"{prefix}{numerator}/{denominator}{suffix}"

    whole, remainder = divmod(numerator, denominator)
    if not remainder:
        return f"{prefix}{whole}{suffix}"
    if not whole:
        return f"{prefix} {remainder}/{denominator}{suffix}"
    return f"{prefix}{whole} {remainder}/{denominator}{suffix}"


def _split_at_point(tokens: list[str]) -> tuple[list[str], list[str]]:
    """Return the tokens before the first decimal point and those after it. Without a point, all come before."""
    if "." not in tokens:
        return tokens, []
    point = tokens.index(".")
    return tokens[:point], tokens[point + 1 :]


def _fill_from_right(tokens: list[str], digits: str) -> str:
    """Put a whole number's digits into the placeholders, from the right. The leftmost takes all remaining digits."""
    pieces = []
    placeholders_left = _count_placeholders(tokens)
    for token in reversed(tokens):
        if token not in _PLACEHOLDERS:
            pieces.append(literal_text(token))
            continue
        placeholders_left -= 1
        taken = digits[-1:] if placeholders_left else digits
        digits = digits.removesuffix(taken)
        pieces.append(taken or _PLACEHOLDERS[token])
    return "".join(reversed(pieces)) + digits  # digits remain only if there was no placeholder


def _fill_from_left(tokens: list[str], digits: str) -> str:
    """Put the digits after a decimal point into the placeholders, from the left, and pad the placeholders left over."""
    remaining_digits = iter(digits)
    pieces = []
    for token in tokens:
        if token in _PLACEHOLDERS:
            pieces.append(next(remaining_digits, _PLACEHOLDERS[token]))
        else:
            pieces.append(literal_text(token))
    return "".join(pieces)


def _count_placeholders(tokens: list[str]) -> int:
    """Return how many of a format's tokens stand for a digit."""
    return sum(1 for token in tokens if token in _PLACEHOLDERS)


def _round_half_up(value: Decimal, decimal_places: int) -> Decimal:
    """Round as Excel does, with halves away from zero."""
    return value.quantize(Decimal(1).scaleb(-decimal_places), context=_ROUNDING)
