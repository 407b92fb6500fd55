"""Whether a reply is the reference's. Rewards and `evaluate` go by the same rules."""

from __future__ import annotations

import re
from collections.abc import Collection
from decimal import Decimal
from typing import Any

# A dash between two digits is a range or a subtraction, not a sign.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212])?[$€£]?(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\B\.\d+)"
)
_FINAL = re.compile(r"####(?=\W*\d)|\\boxed\{")
_QUANTITY = re.compile(r"[-+\u2212]?[$€£¥]?\s?[-+]?\.?\d[\d.,/]*\s?(?:[%$€£¥]|[°²³/\w]{1,12})?\.?")
_MOSTLY = 0.8


def is_exact(reply: str, reference: str) -> bool:
    """But for the amount of white space."""
    return reply.split() == reference.split()


def final_number(text: str) -> Decimal | None:
    """The one after GSM8K's `####` or in `\\boxed{}`, or else the last."""
    _, *marked = _FINAL.split(text)
    found = (marked and _NUMBER.search(marked[0])) or next(reversed(list(_NUMBER.finditer(text))), None)
    return Decimal("-" * bool(found["sign"]) + found["digits"].replace(",", "")) if found else None


def ends_in_a_number(reference: str) -> bool:
    return any(map(_NUMBER.search, reference.split()[-3:]))


def are_quantities(replies: Collection[str]) -> bool:
    """Whether most of these different replies are a number, perhaps with a currency or a unit, as `3 days` is."""
    return sum(bool(_QUANTITY.fullmatch(reply)) for reply in replies) >= _MOSTLY * len(replies)


def as_json(text: str) -> dict[str, Any] | list[Any] | None:
    """None unless all of it is an object or an array."""
    from pydantic_core import from_json

    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict | list) else None
