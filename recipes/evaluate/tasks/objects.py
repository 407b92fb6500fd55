"""Replies in JSON: the share that parses, and how often each field is the reference's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from recipes.answers.comparing import as_json
from recipes.evaluate.intervals import Sample
from recipes.evaluate.tasks.findings import MOSTLY, Answered, Findings, compare_hits

_MOST_FIELDS = 40  # that get a figure of their own


@dataclass(frozen=True)
class _FieldHits:
    """How one model's replies did against the references' fields."""

    is_valid: list[bool]  # for each reply
    right_fields: list[int]  # for each reply
    by_field: dict[str, list[bool]]  # for each field, whether it is right in each reply that should have it


def grade_json(answers: Sequence[Answered]) -> Findings | None:
    """Grade each reply by its JSON fields. Return None unless most references are JSON.

    A reply must be JSON as a whole, as it must for a program that reads it. So one in a code fence is not valid.
    """
    references = {}
    for position, answer in enumerate(answers):
        fields = _fields_of(answer.reference)
        if fields:
            references[position] = fields
    if len(references) < MOSTLY * len(answers):
        return None

    expected = list(references.values())
    base = _check_fields([answers[position].base for position in references], expected)
    tuned = _check_fields([answers[position].tuned for position in references], expected)

    rows = Sample(list(references), [len(fields) for fields in expected])
    metrics = {
        "json_valid": compare_hits("valid JSON", base.is_valid, tuned.is_valid),
        "field_accuracy": rows.compare_shares("field accuracy", base.right_fields, tuned.right_fields),
    }
    is_right = {}
    for position, right_fields in zip(references, tuned.right_fields, strict=True):
        is_right[position] = right_fields == len(references[position])

    commonest = sorted(tuned.by_field, key=lambda name: -len(tuned.by_field[name]))[:_MOST_FIELDS]
    by_field = {name: asdict(compare_hits(name, base.by_field[name], tuned.by_field[name])) for name in commonest}
    return Findings(metrics, is_right, details={"fields": by_field})


def is_same_json(one: Any, other: Any) -> bool:
    """Return whether two values are equal as JSON, in which 1 equals 1.0 but does not equal true."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same_json(value, other[key]) for key, value in one.items())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_same_json, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def _check_fields(replies: Sequence[str], references: Sequence[Mapping[str, Any]]) -> _FieldHits:
    """Parse each reply, and check it for each of its reference's fields."""
    hits = _FieldHits(is_valid=[], right_fields=[], by_field=defaultdict(list))
    for reply, expected in zip(replies, references, strict=True):
        fields = _fields_of(reply)
        right_fields = 0
        for name, value in expected.items():
            is_right = fields is not None and name in fields and is_same_json(fields[name], value)
            hits.by_field[name].append(is_right)
            if is_right:
                right_fields += 1
        hits.is_valid.append(fields is not None)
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
