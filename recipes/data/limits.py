"""How large and how deep a row may be. Both limits lie far above real rows, and make a wrong file fail quickly."""

from __future__ import annotations

from typing import Any

from recipes.data.examples import BrokenRow

MAX_CHARACTERS = 16_000_000
MAX_DEPTH = 64
MAX_CHARACTERS_PER_TOKEN = 32  # far more than any text has on average


class TooLong(BrokenRow):
    def __str__(self) -> str:
        return f"it is longer than {MAX_CHARACTERS:,} characters. Split it, or look for a quote that is never closed."


class TooDeep(BrokenRow):
    def __str__(self) -> str:
        return f"it is nested more than {MAX_DEPTH} levels deep. Check that the file holds rows of data."


def check_limits(row: dict[str, Any]) -> int:
    """Returns the row's size, roughly in characters."""
    size, binary, level = 0, 0, list(row.values())
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, dict | list | tuple):
                size += len(value)
                below.extend(value.values() if isinstance(value, dict) else value)
            elif isinstance(value, bytes):  # an image, which has a limit of its own
                binary += len(value)
            if size > MAX_CHARACTERS:
                raise TooLong
        if not below:
            return size + binary
        level = below
    raise TooDeep
