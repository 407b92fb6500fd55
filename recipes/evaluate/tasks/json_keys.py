"""The keys that a reply in JSON invents, repeats or lacks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from recipes.answers.comparing import as_json
from recipes.answers.json_text import RepeatedKey, parse_strictly

_LONGEST_KEY_SHOWN = 40


class KeyFault(NamedTuple):
    kind: Literal["invented", "repeated", "missing"]
    key: str


def key_faults(reply: str, reference: str) -> list[KeyFault]:
    """Return how a reply's keys differ from its reference's, at any depth. A reply that is no JSON has no keys."""
    try:
        parse_strictly(reply)
    except RepeatedKey as repeated:
        return [KeyFault("repeated", repeated.key)]
    except ValueError:
        return []

    value = as_json(reply)
    if value is None:
        return []
    return list(_differences(value, as_json(reference), prefix=""))


def notes_on_keys(faults_by_reply: Sequence[Sequence[KeyFault]]) -> list[str]:
    """Return a note for each kind of fault in the tuned model's replies, with the key that has it most often."""
    notes = []
    for kind in ("invented", "repeated", "missing"):
        keys_by_reply = [sorted({fault.key for fault in faults if fault.kind == kind}) for faults in faults_by_reply]
        replies_by_key = Counter(key for keys in keys_by_reply for key in keys)
        if replies_by_key:
            replies = sum(1 for keys in keys_by_reply if keys)
            commonest, _ = replies_by_key.most_common(1)[0]
            notes.append(
                f"a key is {kind} in {replies:,} of the tuned model's {len(faults_by_reply):,} replies, "
                f"most often {commonest[:_LONGEST_KEY_SHOWN]!r}"
            )
    return notes


def _differences(value: Any, expected: Any, prefix: str) -> Iterator[KeyFault]:
    """Yield the keys that only one of two values has, by their dotted names.

    Lists are compared item by item. A list of another length is a wrong value, and no fault of the keys.
    """
    if isinstance(value, list) and isinstance(expected, list):
        for item, expected_item in zip(value, expected, strict=False):
            yield from _differences(item, expected_item, prefix)
        return

    fields = _as_object(value)
    expected_fields = _as_object(expected)
    for key in expected_fields | fields:
        if key not in expected_fields:
            yield KeyFault("invented", prefix + key)
        elif key not in fields:
            yield KeyFault("missing", prefix + key)
        else:
            yield from _differences(fields[key], expected_fields[key], f"{prefix}{key}.")


def _as_object(value: Any) -> dict[str, Any]:
    """Return a JSON object as it is, and an empty one for any other value."""
    if isinstance(value, dict):
        return value
    return {}
