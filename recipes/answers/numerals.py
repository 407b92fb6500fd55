"""Parses a number in plain text or in LaTeX, with its sign, separators, fraction, exponent and per cent sign."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fractions import Fraction
from unicodedata import normalize

_MAX_NUMBER_LENGTH = 200  # characters, since a reply may go on counting for ever
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SUPERSCRIPTS = re.compile("[⁺⁻]?[⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
# Each pattern with its plain spelling, applied in this order.
_RESPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in {
        "[\N{MINUS SIGN}\N{HYPHEN}-\N{EN DASH}]": "-",
        r"\b[Nn]egative (?=\d)": "-",
        r"\\approx|≈": "=",
        r"\\leq?\b|<=": "≤",
        r"\\geq?\b|>=": "≥",
        r"\\neq?\b|!=": "≠",
        r"\\pm\b": "±",
        r"(?<=\d) ?([/^]) ?(?=\d)": r"\1",
        "\N{FRACTION SLASH}": "/",
        r"\{,\}|,\\!": ",",
        r"\\[,;: ]|~": " ",
        r"\\!|\\(left|right|displaystyle)(?![a-z])": "",
        r"\\%|\bper ?cent\b": "%",
        r"\\\$": "¤",  # the generic currency sign, since a bare $ may open a formula
        r"\\[dt]frac": r"\\frac",
        r"\\times|\\cdot(?!s)|\N{MULTIPLICATION SIGN}|·": "*",
        r"(?<=\d) ?x ?(?=10\^)": "*",
        r"(?<=\d)\*\*(?=-?\d)": "^",
        r"\*\*": "",  # Markdown's bold type
        r"\^(\\circ|\{\\circ\})": "°",
    }.items()
]

CURRENCY = "[$€£¥₹¤]"
SCALE = "|".join(_SCALES)
DECIMAL = r"""(?:
      \d{1,3}(?:\.\d{3})+,\d+ | \d{1,3}(?:\.\d{3}){2,}            # 1.234,5 and 1.234.567
    | (?:[1-9]\d{0,2}(?:[,_'\ ]\d{3})+ | \d{1,2}(?:,\d\d)+,\d{3})(?!\d)(?:\.\d+)?    # 1,234.5 and India's 1,23,456
    | \d+(?:\.\d+)? | \.\d+
)"""
_EXPONENT = r"[-+]?\d{1,3}"
_POWER = rf"\^(?:{_EXPONENT}|\{{{_EXPONENT}\}}|\({_EXPONENT}\))"
# A decimal with an optional exponent, in one of three forms: 2e3, 2 * 10^3 or 2^3.
_SCIENTIFIC = re.compile(
    rf"""(?P<sign>[-+])?(?P<digits>{DECIMAL})
    (?: [eE](?P<e_exponent>{_EXPONENT}) | \ ?\*\ ?10(?P<power_of_ten>{_POWER}) | (?P<power>{_POWER}) )?""",
    re.VERBOSE,
)
# 3/4 and 1 1/2, and then the same in LaTeX.
_FRACTION = re.compile(r"(?:(?P<whole>\d+) (?=\d+/\d+$))?(?P<numerator>[^/]+?) ?/ ?(?P<denominator>[^/]+)")
_LATEX_FRACTION = re.compile(r"(?P<whole>\d+)? ?\\frac ?(?P<numerator>\{.+?\}|\d) ?(?P<denominator>\{.+\}|\d)")
# Any other letters may be variables, as in 2xy. A unit that is a whole word makes its text prose, and never comes here.
_SHORT_UNIT = r"\ ?(?:[ckm]m|[km]g|m[lLs]|ft|in|lb|oz|hr)|\ [mgshlLKVWNJ]"
# A number with all that may surround it, as in -$2.5 million, 25% or 18 km/h.
_AMOUNT = re.compile(
    rf"""(?P<sign>[-+])?\ ?(?:{CURRENCY}\ ?)?(?P<number>.+?)
    (?:\ (?P<scale>(?i:{SCALE})))? \ ?(?P<per_cent>%)?
    (?: \ ?{CURRENCY} | \ ?°[CF]? | (?:{_SHORT_UNIT})(?:/[sh])?(?:\^\{{?[23]\}}?)? )?""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Number:
    """The exact value of a number in an answer."""

    value: Fraction
    is_per_cent: bool = False  # if so, `value` is the number before the sign: 25 for 25%


def normalize_spelling(text: str) -> str:
    """Return the text with one spelling for each sign, space and operator, so that other patterns need know only one.

    For example, a Unicode minus becomes `-`, `per cent` becomes `%`, and `10²` becomes `10^{2}`.
    """
    if not text.isascii():
        text = _SUPERSCRIPTS.sub(r"^{\g<0>}", text)
        text = _VULGAR_FRACTION.sub(r" \g<0>", text)  # or 1½ would become 11/2
        text = normalize("NFKC", text)
    for pattern, plain in _RESPELLINGS:
        text = pattern.sub(plain, text)
    return re.sub(r"[ \t]+", " ", text)


def parse_number(text: str) -> Number | None:
    """Return the value of a text that is one number, perhaps with a currency or a unit. Otherwise return None.

    The text must have been through `normalize_spelling`.
    """
    if len(text) > _MAX_NUMBER_LENGTH:
        return None
    amount = _AMOUNT.fullmatch(text)
    if amount is None:
        return None
    value = _parse_fraction(amount["number"])
    if value is None:
        return None

    if amount["sign"] == "-":
        value = -value
    if amount["scale"]:
        value *= _SCALES.get(amount["scale"].lower(), 1)
    return Number(value, is_per_cent=bool(amount["per_cent"]))


def _parse_fraction(text: str) -> Fraction | None:
    """Return the value of `3/4`, `1 1/2`, a LaTeX fraction or a plain number. None for other text or division by 0."""
    parts = _LATEX_FRACTION.fullmatch(text) or _FRACTION.fullmatch(text)
    if parts is None:
        return _parse_scientific(text)

    numerator = _parse_scientific(_strip_braces(parts["numerator"]))
    denominator = _parse_scientific(_strip_braces(parts["denominator"]))
    if numerator is None or denominator is None or denominator == 0:
        return None
    return int(parts["whole"] or 0) + numerator / denominator


def _strip_braces(text: str) -> str:
    """Return the text without one pair of LaTeX braces around it, and without white space at its ends."""
    return re.sub(r"^\{(.*)\}$", r"\1", text).strip()


def _parse_scientific(text: str) -> Fraction | None:
    """Return the value of a decimal with an optional exponent (`-1.5`, `2e3`, `2*10^3`, `2^3`), or else None."""
    parts = _SCIENTIFIC.fullmatch(text)
    if parts is None:
        return None

    value = _parse_decimal(parts["digits"])
    exponent_of_ten = parts["e_exponent"] or parts["power_of_ten"]
    if exponent_of_ten:
        value *= Fraction(10) ** _parse_exponent(exponent_of_ten)
    elif parts["power"] and value != 0:  # 0 has no negative powers
        value **= _parse_exponent(parts["power"])

    if parts["sign"] == "-":
        return -value
    return value


def _parse_decimal(digits: str) -> Fraction:
    """Return the value of digits with separators, in the English style (1,234.5) or the continental (1.234,5)."""
    has_point_before_comma = "." in digits and digits.find(".") < digits.find(",")
    if has_point_before_comma or digits.count(".") > 1:  # then the points separate thousands
        return Fraction(digits.replace(".", "").replace(",", "."))
    return Fraction(re.sub("[,_' ]", "", digits))


def _parse_exponent(text: str) -> int:
    """Return the integer in an exponent that is written as `-3`, `^-3`, `^{-3}` or `^(-3)`."""
    return int(text.strip("^{}()"))
