"""How large and how deep a row may be. Both limits lie far above real rows, and make a wrong file fail quickly."""

from __future__ import annotations

from typing import Any

from recipes.data.examples import BrokenRow

MAX_CHARACTERS = 16_000_000
MAX_DEPTH = 64
MAX_CHARACTERS_PER_TOKEN = 32  # far more than any text has on average


class TooLong(BrokenRow):
    """A row has more than `MAX_CHARACTERS` characters."""

    def __str__(self) -> str:
        return f"it is longer than {MAX_CHARACTERS:,} characters. Split it, or look for a quote that is never closed."


class TooDeep(BrokenRow):
    """A row has lists or dictionaries nested more than `MAX_DEPTH` levels deep."""

    def __str__(self) -> str:
        return f"it is nested more than {MAX_DEPTH} levels deep. Check that the file holds rows of data."


def check_limits(row: dict[str, Any]) -> int:
    """Return the row's size, roughly in characters. Raise `TooLong` or `TooDeep` if the row is past a limit."""
    characters = 0
    image_bytes = 0  # counted apart, as images have a limit of their own
    level = list(row.values())
    for _ in range(MAX_DEPTH):
        next_level: list[Any] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, dict):
                characters += len(value)
                next_level.extend(value.values())
            elif isinstance(value, list | tuple):
                characters += len(value)
                next_level.extend(value)
            elif isinstance(value, bytes):
                image_bytes += len(value)
            if characters > MAX_CHARACTERS:
                raise TooLong
        if not next_level:
            return characters + image_bytes
        level = next_level
    raise TooDeep
