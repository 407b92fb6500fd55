"""Rows that lie in lists inside other rows, as SQuAD's questions do: `dataset.explode`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recipes.core.errors import did_you_mean
from recipes.data.examples import BrokenRow
from recipes.data.formats.columns import field_of
from recipes.data.formats.messages import is_message

_DEEPEST = 4


def exploded(row: Mapping[Any, Any], path: str) -> list[dict[Any, Any]]:
    """Return a row for each object in the lists that a path such as `paragraphs.qas` names.

    Each has the other columns of the objects around it too, unless it has one of the same name.
    """
    key, _, rest = path.partition(".")
    items = row.get(key)
    if not isinstance(items, list) or not all(isinstance(item, Mapping) for item in items):
        hint = did_you_mean(key, map(str, row)) if key not in row else ""
        raise BrokenRow(f"dataset.explode names {key}, which is no list of objects there.{hint}")
    around = {name: value for name, value in row.items() if name != key}
    rows = [around | dict(item) for item in items]
    if rest:
        return [inner for one in rows for inner in exploded(one, rest)]
    return rows


def path_to_rows(row: Mapping[Any, Any], depth: int = 0) -> str | None:
    """The `dataset.explode` that leads to objects with a prompt, if the row has none of its own."""
    if depth == _DEEPEST or _has_prompt(row):
        return None
    for key, items in row.items():
        if not (isinstance(items, list) and items and all(isinstance(item, Mapping) for item in items)):
            continue
        if _has_prompt(items[0]) and not is_message(items[0]):
            return str(key)
        rest = path_to_rows(items[0], depth + 1)
        if rest:
            return f"{key}.{rest}"
    return None


def path_to_text(value: Any) -> list[str]:
    """The keys that lead to the first `text` inside a cell such as SQuAD's answers. Empty for any other cell."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping) and "text" in value[0]:
        return ["0", "text"]
    if isinstance(value, Mapping) and "text" in value:
        if isinstance(value["text"], list):
            return ["text", "0"]
        return ["text"]
    return []


def _has_prompt(row: Mapping[Any, Any]) -> bool:
    return any(field_of(str(name)) in ("prompt", "messages") for name in row)
