"""Splits Excel's formats for numbers and dates into tokens."""

from __future__ import annotations

import re

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|e[-+]|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)


def tokenize_format(number_format: str) -> list[str]:
    """Split an Excel format into tokens: `[Red]d mmm` gives ["[Red]", "d", " ", "mmm"]."""
    return _TOKEN.findall(number_format)


def literal_text(token: str) -> str:
    """Return the text that Excel shows for a token which stands for no part of the value, such as `"kg"` or `[Red]`."""
    if len(token) == 1:
        return token
    if token.startswith("[$"):  # a currency and its locale, as in [$€-1]
        return token[2:-1].partition("-")[0]
    if token.startswith('"'):
        return token[1:-1]
    if token.startswith("\\"):
        return token[1:]
    if token.startswith("_"):  # `_x` leaves a gap as wide as x
        return " "
    if token.startswith(("*", "[")):  # `*x` fills the cell with x, and other brackets hold a colour or a condition
        return ""
    return token
