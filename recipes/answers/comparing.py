"""Says whether a reply gives its reference's answer, and tells what kind of answer a text is."""

from __future__ import annotations

import re
import threading
from collections.abc import Collection
from typing import Any

from recipes.answers.final_answer import final_answer
from recipes.answers.numerals import Number, read_number

_QUANTITY = re.compile(r"[-+\u2212]?[$€£¥]?\s?[-+]?\.?\d[\d.,/]*\s?(?:[%$€£¥]|[°²³/\w]{1,12})?\.?")
_MOSTLY, _LONGEST_FORMULA = 0.8, 500
# math-verify takes the range 3-5 for -2 and the time 10:30 for a third, and drops the base of 52_8.
_IS_ALGEBRA = re.compile(r"[\\^√π(\[]|[a-z][-+]|[-+]\d*[a-z]|, ")
_HAS_A_BASE = re.compile(r"\d_")
_IN_LATEX = str.maketrans(
    {"π": r"\pi ", "√": r"\sqrt ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm ", "¤": ""}
)
_DIGITS_COMPARED, _SECONDS_A_FORMULA = 30, 5


def is_exact(reply: str, reference: str) -> bool:
    """Whether the two texts are the same, but for the amount of white space."""
    return reply.split() == reference.split()


def has_final_answer_of(reply: str, reference: str) -> bool | None:
    """Whether the reply's final answer has the value of the reference's. None if the reference is no number."""
    due = final_answer(reference)
    if due is None:
        return None
    given = final_answer(reply)
    return given is not None and _are_equal(given, due)


def _are_equal(given: str, due: str) -> bool:
    """A number is matched only by a number, so that a reply earns nothing by repeating the question's `2 + 3`."""
    given_number, due_number = read_number(given), read_number(due)
    if due_number:
        return given_number is not None and _are_equal_numbers(given_number, due_number)
    if given.replace(" ", "") == due.replace(" ", ""):
        return True
    if max(len(given), len(due)) > _LONGEST_FORMULA:
        return False
    return bool(_IS_ALGEBRA.search(due)) and not _HAS_A_BASE.search(due + given) and _are_equal_formulas(given, due)


def _are_equal_numbers(one: Number, other: Number) -> bool:
    """`25%` is 0.25. It is 25 too, since the answer to "what per cent?" is often stored without the sign."""
    if one.value == other.value:
        return True
    if one.is_per_cent == other.is_per_cent:
        return False
    per_cent, plain = (one, other) if one.is_per_cent else (other, one)
    return per_cent.value == 100 * plain.value


def _are_equal_formulas(given: str, due: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    # Its time limit works by a signal, which only the main thread gets.
    seconds = _SECONDS_A_FORMULA if threading.current_thread() is threading.main_thread() else None
    in_latex = (text.translate(_IN_LATEX) for text in (due, given))
    as_box = [LatexExtractionConfig(boxed_match_priority=0)]
    formulas = [parse(rf"\boxed{{{text}}}", as_box, "no_fallback", parsing_timeout=seconds) for text in in_latex]
    return verify(*formulas, _DIGITS_COMPARED, _DIGITS_COMPARED, timeout_seconds=seconds)


def are_quantities(replies: Collection[str]) -> bool:
    """Whether most of these different replies are a number, perhaps with a currency or a unit, as `3 days` is."""
    return sum(bool(_QUANTITY.fullmatch(reply)) for reply in replies) >= _MOSTLY * len(replies)


def as_json(text: str) -> dict[str, Any] | list[Any] | None:
    """Return the object or the array that all of the text spells, or None."""
    from pydantic_core import from_json

    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict | list) else None
