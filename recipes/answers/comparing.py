"""Decides whether a reply gives its reference's answer, and tells what kind of answer a text is."""

from __future__ import annotations

import re
import threading
from collections.abc import Collection
from typing import Any

from recipes.answers.final_answer import MAX_FORMULA_LENGTH, final_answer
from recipes.answers.json_text import parse_strictly
from recipes.answers.numerals import Number, parse_number

_QUANTITY = re.compile(r"[-+\u2212]?[$€£¥]?\s?[-+]?\.?\d[\d.,/]*\s?(?:[%$€£¥]|[°²³/\w]{1,12})?\.?")
_MIN_SHARE_OF_QUANTITIES = 0.8
# math-verify takes the range 3-5 for -2 and the time 10:30 for a third, and drops the base of 52_8.
# So it is asked only about a reference that has a sign of algebra, and never about a number with a base.
_SIGN_OF_ALGEBRA = re.compile(r"[\\^√π(\[]|[a-z][-+]|[-+]\d*[a-z]|, ")
_NUMBER_WITH_BASE = re.compile(r"\d_")
_SYMBOLS_TO_LATEX = str.maketrans(
    {"π": r"\pi ", "√": r"\sqrt ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm ", "¤": ""}
)
_DIGITS_COMPARED = 30
_FORMULA_TIMEOUT_SECONDS = 5


def is_exact_match(reply: str, reference: str) -> bool:
    """Return whether the two texts are the same, apart from the amount of white space."""
    return reply.split() == reference.split()


def final_answers_match(reply: str, reference: str) -> bool | None:
    """Return whether the reply's final answer has the same value as the reference's.

    Return None if the reference has no number or formula to compare with.
    """
    expected = final_answer(reference)
    if expected is None:
        return None
    given = final_answer(reply)
    return given is not None and _are_equal_answers(given, expected)


def _are_equal_answers(given: str, expected: str) -> bool:
    """Return whether two final answers are equal as numbers, as text without spaces, or as formulas.

    A number is matched only by a number, so that a reply earns nothing by repeating the question's `2 + 3`.
    """
    given_number = parse_number(given)
    expected_number = parse_number(expected)
    if expected_number is not None:
        return given_number is not None and _are_equal_numbers(given_number, expected_number)

    if given.replace(" ", "") == expected.replace(" ", ""):
        return True
    if max(len(given), len(expected)) > MAX_FORMULA_LENGTH:
        return False
    if not _SIGN_OF_ALGEBRA.search(expected) or _NUMBER_WITH_BASE.search(expected + given):
        return False
    return _are_equal_formulas(given, expected)


def _are_equal_numbers(first: Number, second: Number) -> bool:
    """Return whether two numbers are equal, where `25%` equals both 0.25 and 25.

    It equals 25 because the answer to "what per cent?" is often stored without the sign.
    """
    if first.value == second.value:
        return True
    if first.is_per_cent and not second.is_per_cent:
        return first.value == 100 * second.value
    if second.is_per_cent and not first.is_per_cent:
        return second.value == 100 * first.value
    return False


def _are_equal_formulas(given: str, expected: str) -> bool:
    """Return whether math-verify finds two formulas equivalent, as `1 + x^2` and `x^2+1` are."""
    from math_verify import LatexExtractionConfig, parse, verify

    # math-verify's time limit works by a signal, which only the main thread receives.
    timeout = None
    if threading.current_thread() is threading.main_thread():
        timeout = _FORMULA_TIMEOUT_SECONDS

    def parse_formula(text: str) -> Any:
        """Parse all of the text as one formula, by putting it in a LaTeX box and having math-verify read the box."""
        boxed = rf"\boxed{{{text.translate(_SYMBOLS_TO_LATEX)}}}"
        return parse(boxed, [LatexExtractionConfig(boxed_match_priority=0)], "no_fallback", parsing_timeout=timeout)

    return verify(
        parse_formula(expected), parse_formula(given), _DIGITS_COMPARED, _DIGITS_COMPARED, timeout_seconds=timeout
    )


def are_quantities(replies: Collection[str]) -> bool:
    """Return whether most of these distinct replies are a number, perhaps with a currency or a unit, as `3 days` is."""
    quantity_count = sum(1 for reply in replies if _QUANTITY.fullmatch(reply))
    return quantity_count >= _MIN_SHARE_OF_QUANTITIES * len(replies)


def as_json(text: str) -> dict[str, Any] | list[Any] | None:
    """Return the JSON object or array that a text is. Return None for invalid JSON, a repeated key or another value."""
    from pydantic_core import from_json

    try:
        from_json(text)  # refuses lone surrogates, and nesting too deep to walk, both of which Python's parser takes
        value = parse_strictly(text)
    except ValueError:
        return None
    if isinstance(value, dict | list):
        return value
    return None
