"""A user's metric: a function of the prompt, the reply and the reference, where more is better."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from recipes.core.errors import USER_CODE_FAILURES, RunError, described
from recipes.evaluate.intervals import Sample
from recipes.evaluate.tasks.findings import Answered, Findings

Metric = Callable[[str, str, str], Any]


def of_own(answers: Sequence[Answered], name: str, metric: Metric) -> Findings:
    """It passes over a row for which it returns None."""
    pairs = {at: [_value(name, metric, one, side) for side in ("base", "tuned")] for at, one in enumerate(answers)}
    pairs = {at: pair for at, pair in pairs.items() if None not in pair}
    if not pairs:
        raise RunError(f"the metric {name} returned None for every row. It must return a number, or True or False.")
    compared = Sample(list(pairs)).hits_or_numbers(name, *zip(*pairs.values(), strict=True))
    is_right = {at: bool(tuned) for at, (_, tuned) in pairs.items()} if compared.unit == "share" else {}
    return Findings({name: compared}, is_right)


def _value(name: str, metric: Metric, one: Answered, side: str) -> Any:
    try:
        if (value := metric(one.prompt, getattr(one, side), one.reference)) is not None and not math.isfinite(value):
            raise ValueError(f"it returned {value}")
    except USER_CODE_FAILURES as error:
        cause = described(error)
        raise RunError(f"the metric {name} failed on the {side} model's reply to {one.origin}, with {cause}") from error
    return value if value is None else float(value)
