"""Reads a number whole, in plain text or in LaTeX: its sign, separators, fraction, exponent and per cent sign."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fractions import Fraction
from unicodedata import normalize

_LONGEST = 200  # characters. A reply may go on counting for ever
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
_SCIENTIFIC = re.compile(
    rf"""(?P<sign>[-+])?(?P<digits>{DECIMAL})
    (?: [eE](?P<of_e>{_EXPONENT}) | \ ?\*\ ?10(?P<of_ten>{_POWER}) | (?P<of_itself>{_POWER}) )?""",
    re.VERBOSE,
)
_FRACTION = re.compile(r"(?:(?P<whole>\d+) (?=\d+/\d+$))?(?P<above>[^/]+?) ?/ ?(?P<below>[^/]+)")
_LATEX_FRACTION = re.compile(r"(?P<whole>\d+)? ?\\frac ?(?P<above>\{.+?\}|\d) ?(?P<below>\{.+\}|\d)")
# Any other letters may be variables, as in 2xy. A unit that is a whole word makes its text prose, and never comes here.
_SHORT_UNIT = r"\ ?(?:[ckm]m|[km]g|m[lLs]|ft|in|lb|oz|hr)|\ [mgshlLKVWNJ]"
_AMOUNT = re.compile(
    rf"""(?P<sign>[-+])?\ ?(?:{CURRENCY}\ ?)?(?P<number>.+?)
    (?:\ (?P<scale>(?i:{SCALE})))? \ ?(?P<per_cent>%)?
    (?: \ ?{CURRENCY} | \ ?°[CF]? | (?:{_SHORT_UNIT})(?:/[sh])?(?:\^\{{?[23]\}}?)? )?""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Number:
    value: Fraction
    is_per_cent: bool = False  # then `value` is what stands before the sign


def respelt(text: str) -> str:
    """Return the text with one spelling for each sign, space and operator, so that no other pattern need know more."""
    if not text.isascii():
        text = _SUPERSCRIPTS.sub(lambda power: f"^{{{power[0]}}}", text)
        text = normalize("NFKC", _VULGAR_FRACTION.sub(r" \g<0>", text))
    for pattern, plain in _RESPELLINGS:
        text = pattern.sub(plain, text)
    return re.sub(r"[ \t]+", " ", text)


def read_number(text: str) -> Number | None:
    """Return the value of a `respelt` text that is one number, perhaps with a currency or a unit. Otherwise None."""
    amount = _AMOUNT.fullmatch(text) if len(text) <= _LONGEST else None
    if amount is None or (value := _fraction(amount["number"])) is None:
        return None
    if amount["sign"] == "-":
        value = -value
    return Number(value * _SCALES.get((amount["scale"] or "").lower(), 1), is_per_cent=bool(amount["per_cent"]))


def _fraction(text: str) -> Fraction | None:
    parts = _LATEX_FRACTION.fullmatch(text) or _FRACTION.fullmatch(text)
    if parts is None:
        return _scientific(text)
    above, below = (_scientific(re.sub(r"^\{(.*)\}$", r"\1", parts[name]).strip()) for name in ("above", "below"))
    if above is None or not below:
        return None
    return int(parts["whole"] or 0) + above / below


def _scientific(text: str) -> Fraction | None:
    parts = _SCIENTIFIC.fullmatch(text)
    if parts is None:
        return None
    value = _decimal(parts["digits"])
    if not parts["of_itself"]:
        value *= Fraction(10) ** _exponent(parts["of_e"] or parts["of_ten"] or "0")
    elif value:
        value **= _exponent(parts["of_itself"])
    return -value if parts["sign"] == "-" else value


def _decimal(digits: str) -> Fraction:
    has_points_between_thousands = digits.count(".") > 1 or -1 < digits.find(".") < digits.find(",")
    if has_points_between_thousands:
        return Fraction(digits.replace(".", "").replace(",", "."))
    return Fraction(re.sub("[,_' ]", "", digits))


def _exponent(text: str) -> int:
    return int(text.strip("^{}()"))
