"""The pieces that Excel's formats of numbers and dates are made of."""

from __future__ import annotations

import re

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|e[-+]|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)


def tokens_of(number_format: str) -> list[str]:
    return _TOKEN.findall(number_format)


def literal(token: str) -> str:
    """What a token shows that stands for no part of the value."""
    if len(token) == 1:
        return token
    if token.startswith("[$"):  # a currency and its locale
        return token[2:-1].partition("-")[0]
    # `_x` leaves a gap as wide as x, `*x` fills the cell with x, and other brackets hold a colour or a condition.
    return {'"': token[1:-1], "\\": token[1:], "_": " ", "*": "", "[": ""}.get(token[0], token)
