"""Flatten rows that lie in lists inside other rows, as SQuAD's questions do: `dataset.explode`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recipes.core.errors import did_you_mean
from recipes.data.examples import BrokenRow
from recipes.data.formats.columns import field_of
from recipes.data.formats.messages import is_message

_MAX_DEPTH = 4


def exploded(row: Mapping[Any, Any], path: str) -> list[dict[Any, Any]]:
    """Return a row for each object in the lists that a path such as `paragraphs.qas` names.

    Each new row also gets the other columns of the objects around it, unless it has a column of the same name.
    """
    key, _, rest_of_path = path.partition(".")
    items: Any = row.get(key)
    if not _is_list_of_objects(items):
        problem = f"dataset.explode names {key}, which is no list of objects there."
        if key not in row:
            problem += did_you_mean(key, map(str, row))
        raise BrokenRow(problem)

    outer_columns = {name: value for name, value in row.items() if name != key}
    rows = [outer_columns | dict(item) for item in items]
    if not rest_of_path:
        return rows

    inner_rows = []
    for outer_row in rows:
        inner_rows += exploded(outer_row, rest_of_path)
    return inner_rows


def path_to_rows(row: Mapping[Any, Any], depth: int = 0) -> str | None:
    """Return a `dataset.explode` path to nested objects that have a prompt, if the row has no prompt of its own."""
    if depth == _MAX_DEPTH or _has_prompt(row):
        return None
    for key, items in row.items():
        if not _is_list_of_objects(items) or not items:
            continue
        if _has_prompt(items[0]) and not is_message(items[0]):
            return str(key)
        rest_of_path = path_to_rows(items[0], depth + 1)
        if rest_of_path:
            return f"{key}.{rest_of_path}"
    return None


def path_to_text(value: Any) -> list[str]:
    """Return the keys that lead to the first `text` inside a cell such as SQuAD's answers, or [] for any other cell."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping) and "text" in value[0]:
        return ["0", "text"]
    if isinstance(value, Mapping) and "text" in value:
        if isinstance(value["text"], list):
            return ["text", "0"]
        return ["text"]
    return []


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)


def _has_prompt(row: Mapping[Any, Any]) -> bool:
    """Return whether one of the row's columns is named as a prompt or as a conversation."""
    return any(field_of(str(name)) in ("prompt", "messages") for name in row)
