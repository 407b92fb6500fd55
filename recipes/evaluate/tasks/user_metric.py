"""A user's metric: a function of the prompt, the reply and the reference, where more is better."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from recipes.core.errors import USER_CODE_FAILURES, RunError, described
from recipes.evaluate.intervals import Sample
from recipes.evaluate.tasks.findings import Answered, Findings

Metric = Callable[[str, str, str], Any]


def grade_by_user_metric(answers: Sequence[Answered], name: str, metric: Metric) -> Findings:
    """Grade the replies by a user's function, leaving out each row where it returns None for either model.

    If it returns only 0 and 1, it also says which replies are right. Raise `RunError` if it fails or grades no row.
    """
    positions = []
    base = []
    tuned = []
    for position, answer in enumerate(answers):
        before = _call_metric(name, metric, answer, answer.base, "base")
        after = _call_metric(name, metric, answer, answer.tuned, "tuned")
        if before is not None and after is not None:
            positions.append(position)
            base.append(before)
            tuned.append(after)
    if not positions:
        raise RunError(f"the metric {name} returned None for every row. It must return a number, or True or False.")

    comparison = Sample(positions).compare_hits_or_means(name, base, tuned)
    is_right = {}
    if comparison.unit == "share":
        is_right = {position: bool(value) for position, value in zip(positions, tuned, strict=True)}
    return Findings({name: comparison}, is_right)


def _call_metric(name: str, metric: Metric, answer: Answered, reply: str, model_name: str) -> float | None:
    """Return the metric's value for one model's reply. Raise `RunError` unless that is a finite number or None."""
    try:
        value = metric(answer.prompt, reply, answer.reference)
        if value is None:
            return None
        if not math.isfinite(value):
            raise ValueError(f"it returned {value}")
    except USER_CODE_FAILURES as error:
        where = f"the {model_name} model's reply to {answer.origin}"
        raise RunError(f"the metric {name} failed on {where}, with {described(error)}") from error
    return float(value)
