"""Replies in JSON: the share that parses, the share with the right keys, and how often each field is right."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from recipes.answers.comparing import as_json
from recipes.evaluate.intervals import Sample
from recipes.evaluate.tasks.findings import MOSTLY, Answered, Findings, compare_hits
from recipes.evaluate.tasks.json_keys import KeyFault, key_faults, notes_on_keys

_MOST_FIELDS = 40  # that get a figure of their own


@dataclass(frozen=True)
class _FieldHits:
    """How one model's replies did against the references' fields."""

    is_valid: list[bool]  # for each reply
    key_faults: list[list[KeyFault]]  # for each reply
    right_fields: list[int]  # for each reply
    by_field: dict[str, list[bool]]  # for each field, whether it is right in each reply that should have it

    @property
    def has_right_keys(self) -> list[bool]:
        """For each reply, whether it is valid and has its reference's keys and no others."""
        return [is_valid and not faults for is_valid, faults in zip(self.is_valid, self.key_faults, strict=True)]


def grade_json(answers: Sequence[Answered]) -> Findings | None:
    """Grade each reply by its JSON fields. Return None unless most references are JSON.

    A reply must be JSON as a whole, as it must for a program that reads it. So one in a code fence is not valid,
    and nor is one that repeats a key. A reply is right if it has all of its reference's fields and no others.
    """
    references = {}
    for position, answer in enumerate(answers):
        fields = _fields_of(answer.reference)
        if fields:
            references[position] = fields
    if len(references) < MOSTLY * len(answers):
        return None

    expected = [answers[position].reference for position in references]
    base = _check_fields([answers[position].base for position in references], expected)
    tuned = _check_fields([answers[position].tuned for position in references], expected)

    rows = Sample(list(references), [len(fields) for fields in references.values()])
    metrics = {
        "json_valid": compare_hits("valid JSON", base.is_valid, tuned.is_valid),
        "key_accuracy": compare_hits("right keys", base.has_right_keys, tuned.has_right_keys),
        "field_accuracy": rows.compare_shares("field accuracy", base.right_fields, tuned.right_fields),
    }
    is_right = {}
    for position, has_right_keys, right_fields in zip(
        references, tuned.has_right_keys, tuned.right_fields, strict=True
    ):
        is_right[position] = has_right_keys and right_fields == len(references[position])

    commonest = sorted(tuned.by_field, key=lambda name: -len(tuned.by_field[name]))[:_MOST_FIELDS]
    by_field = {name: asdict(compare_hits(name, base.by_field[name], tuned.by_field[name])) for name in commonest}
    return Findings(metrics, is_right, details={"fields": by_field}, notes=notes_on_keys(tuned.key_faults))


def is_same_json(one: Any, other: Any) -> bool:
    """Return whether two values are equal as JSON, in which 1 equals 1.0 but does not equal true."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same_json(value, other[key]) for key, value in one.items())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_same_json, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def _check_fields(replies: Sequence[str], references: Sequence[str]) -> _FieldHits:
    """Parse each reply, and check it for its keys and for each of its reference's fields."""
    hits = _FieldHits(is_valid=[], key_faults=[], right_fields=[], by_field=defaultdict(list))
    for reply, reference in zip(replies, references, strict=True):
        expected = _fields_of(reference) or {}
        fields = _fields_of(reply)
        right_fields = 0
        for name, value in expected.items():
            is_right = fields is not None and name in fields and is_same_json(fields[name], value)
            hits.by_field[name].append(is_right)
            if is_right:
                right_fields += 1
        hits.is_valid.append(fields is not None)
        hits.key_faults.append(key_faults(reply, reference))
        hits.right_fields.append(right_fields)
    return hits


def _fields_of(text: str) -> dict[str, Any] | None:
    """Return a JSON object's values by dotted names, or a JSON list as the one field `[]`, or else None."""
    value = as_json(text)
    if isinstance(value, dict):
        return _flatten(value)
    if isinstance(value, list):
        return {"[]": value}
    return None


def _flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of nested objects by dotted names, such as `to.zip`. An empty object is a value itself."""
    fields: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            fields |= _flatten(value, f"{prefix}{key}.")
        else:
            fields[prefix + key] = value
    return fields
