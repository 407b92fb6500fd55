"""Replies in JSON: the share that parses, and how often each field is the reference's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from recipes.answers.comparing import as_json
from recipes.evaluate.intervals import Sample
from recipes.evaluate.tasks.findings import MOSTLY, Answered, Findings, hits

_MOST_FIELDS = 40  # that get a figure of their own


def of_objects(answers: Sequence[Answered]) -> Findings | None:
    """A reply must be JSON as a whole, as it must for a program that reads it. So one in a code fence is not."""
    references = {at: fields for at, one in enumerate(answers) if (fields := _fields_of(one.reference))}
    if len(references) < MOSTLY * len(answers):
        return None
    valid, right, by_field = [], [], defaultdict(list)
    for at, due in references.items():
        base, tuned = _fields_of(answers[at].base), _fields_of(answers[at].tuned)
        valid.append((base is not None, tuned is not None))
        pairs = {name: (_has(base, name, value), _has(tuned, name, value)) for name, value in due.items()}
        right.append([sum(side) for side in zip(*pairs.values(), strict=True)])
        for name, pair in pairs.items():
            by_field[name].append(pair)
    rows = Sample(list(references), list(map(len, references.values())))
    commonest = sorted(by_field, key=lambda name: -len(by_field[name]))[:_MOST_FIELDS]
    return Findings(
        {
            "json_valid": hits("valid JSON", valid),
            "field_accuracy": rows.shares("field accuracy", *zip(*right, strict=True)),
        },
        {at: tuned == len(due) for (at, due), (_, tuned) in zip(references.items(), right, strict=True)},
        {"fields": {name: asdict(hits(name, by_field[name])) for name in commonest}},
    )


def is_same(one: Any, other: Any) -> bool:
    """As JSON values, among which 1 is 1.0 but is not true."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same(value, other[key]) for key, value in one.items())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def _has(fields: dict[str, Any] | None, name: str, value: Any) -> bool:
    return fields is not None and name in fields and is_same(fields[name], value)


def _fields_of(text: str) -> dict[str, Any] | None:
    value = as_json(text)
    return _leaves(value) if isinstance(value, dict) else {"[]": value} if isinstance(value, list) else None


def _leaves(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for key, value in tree.items():
        leaves |= _leaves(value, f"{prefix}{key}.") if value and isinstance(value, dict) else {prefix + key: value}
    return leaves
