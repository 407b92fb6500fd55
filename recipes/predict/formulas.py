"""Detects the cells of a CSV file that a spreadsheet would run as formulas, rather than show."""

from __future__ import annotations

import re

_CELL = r"\$?[a-z]{1,3}\$?\d+"
_NUMBER = r"[\d.,]++(?:e[-+]?\d+)?%?"
_OPERAND = rf'[-+(\s]*+(?:{_CELL}|{_NUMBER}|"[^"]*+")[)\s]*+'
_SIGNED_NUMBER = re.compile(rf"[-+]\s*{_NUMBER}\s*", re.IGNORECASE)
_ARITHMETIC = re.compile(rf"{_OPERAND}(?:[-+*/^&:<>=]{{1,2}}+{_OPERAND})*+", re.IGNORECASE)
_CALL_OR_REFERENCE = re.compile(
    rf"""
      \A[-+@(]++[^\W\d][\w.]*+\(                    # a function that opens the cell, as in @NOW()
    | [^\W\d][\d.]{{0,3}}\([^()"\d:]*+[("\d:]       # any other function with real arguments, unlike item(s)
    | \w\s++\(\s*+(?:"|{_CELL}|\w++\()              # a function with a space before arguments that are not prose
    | !(?:{_CELL}|['"])                             # a cell of another sheet or file
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_formula(text: str) -> bool:
    """Return whether the text starts with `=`, or with `+`, `-` or `@` and then computes something.

    A phone number with spaces, a name such as `@bob`, a bullet and a signed number compute nothing.
    """
    text = text.lstrip()
    if text.startswith("="):
        return True
    if not text.startswith(("+", "-", "@")) or _SIGNED_NUMBER.fullmatch(text):
        return False

    after_bar = text.partition("|")[2]
    if "!" in after_bar.rstrip().rstrip("!"):  # DDE starts a program, as in cmd|'/c calc'!A0
        return True
    return bool(_CALL_OR_REFERENCE.search(text) or _ARITHMETIC.fullmatch(text))
