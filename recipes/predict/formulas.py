"""Which cells of a CSV file a spreadsheet would run, rather than show."""

from __future__ import annotations

import re

_CELL = r"\$?[a-z]{1,3}\$?\d+"
_NUMBER = r"[\d.,]++(?:e[-+]?\d+)?%?"
_OPERAND = rf'[-+(\s]*+(?:{_CELL}|{_NUMBER}|"[^"]*+")[)\s]*+'
_A_SIGNED_NUMBER = re.compile(rf"[-+]\s*{_NUMBER}\s*", re.IGNORECASE)
_ARITHMETIC = re.compile(rf"{_OPERAND}(?:[-+*/^&:<>=]{{1,2}}+{_OPERAND})*+", re.IGNORECASE)
_REACHES_OUT = re.compile(
    rf"""
      \A[-+@(]++[^\W\d][\w.]*+\(                    # a function that opens the cell, as in @NOW()
    | [^\W\d][\d.]{{0,3}}\([^()"\d:]*+[("\d:]       # any other that is given something to work on, unlike item(s)
    | \w\s++\(\s*+(?:"|{_CELL}|\w++\()              # one with a space before arguments that are no prose
    | !(?:{_CELL}|['"])                             # a cell of another sheet or file
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_formula(text: str) -> bool:
    """Whether it starts with `=`, or with `+`, `-` or `@` and then computes something.

    A phone number with spaces, a name such as `@bob`, a bullet and a signed number compute nothing.
    """
    text = text.lstrip()
    if text.startswith("="):
        return True
    if not text.startswith(("+", "-", "@")) or _A_SIGNED_NUMBER.fullmatch(text):
        return False
    starts_a_program = "!" in text.partition("|")[2].rstrip().rstrip("!")  # DDE, as in cmd|'/c calc'!A0
    return starts_a_program or bool(_REACHES_OUT.search(text) or _ARITHMETIC.fullmatch(text))
