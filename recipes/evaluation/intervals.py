"""Means with their 95% intervals. Rows that share a prompt are not independent, so they count as one draw."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy
from numpy.typing import NDArray

Values = Sequence[float]
_Z = 1.959964
# Student's t in powers of 1/degrees (Abramowitz and Stegun, 26.7.5), which is within 1% from two degrees on.
_T_SERIES, _T_OF_ONE = (_Z, 2.372271, 2.822499, 2.555850, 1.589534), 12.706


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None  # one draw says nothing of the spread
    high: float | None = None

    def through(self, rising: Callable[[float], float]) -> Estimate:
        return Estimate(rising(self.value), *(None if end is None else rising(end) for end in (self.low, self.high)))


@dataclass(frozen=True)
class Comparison:
    label: str
    unit: Literal["number", "share"]
    rows: int
    base: Estimate
    tuned: Estimate
    change: Estimate
    verdict: Literal["better", "worse", "within noise"]


class Sample:
    """Rows with their prompts, and what each counts for: its tokens, or else 1."""

    def __init__(self, prompts: Sequence[Hashable], weights: Values | None = None) -> None:
        numbers: dict[Hashable, int] = {}
        self._draws = numpy.array([numbers.setdefault(prompt, len(numbers)) for prompt in prompts])
        self._weights = self._by_draw(weights or [1] * len(prompts))

    def numbers(self, label: str, base: Values, tuned: Values, *, better: Literal[1, -1]) -> Comparison:
        """The values are each row's sums. The change is taken row by row, so that a hard row adds no noise to it."""
        change = self.mean(numpy.subtract(tuned, base, dtype=float))
        return self._compared(label, "number", self.mean(base), self.mean(tuned), change, better)

    def shares(self, label: str, base: Values, tuned: Values) -> Comparison:
        ends = (self.mean(side).through(lambda share: min(1.0, max(0.0, share))) for side in (base, tuned))
        return self._compared(
            label, "share", next(ends), next(ends), self.mean(numpy.subtract(tuned, base, dtype=float)), 1
        )

    def hits(self, label: str, base: Values, tuned: Values, *, chance: float | None = None) -> Comparison:
        """For rows that are right or wrong, where a few that happen to agree would look like certainty."""
        if chance is not None:  # the base model has no opinion, so it has no interval either
            change = self._wilson(tuned).through(lambda share: share - chance)
            return self._compared(label, "share", Estimate(sum(base) / len(base)), self._wilson(tuned), change, 1)
        change = self.mean(numpy.subtract(tuned, base, dtype=float), doubts=True)
        change = change.through(lambda step: min(1.0, max(-1.0, step)))
        return self._compared(label, "share", self._wilson(base), self._wilson(tuned), change, 1)

    def mean(self, sums: Values | NDArray[numpy.float64], *, doubts: bool = False) -> Estimate:
        """With doubts, the interval is as if one more draw had gained and one had lost (after Bonett and Price)."""
        totals, weights = self._by_draw(sums), self._weights
        value = float(totals.sum() / weights.sum())
        if len(weights) < 2 or not math.isfinite(value):
            return Estimate(value)
        if doubts:
            one = weights.mean()
            totals, weights = numpy.append(totals, [one, -one]), numpy.append(weights, [one, one])
        centre, draws = totals.sum() / weights.sum(), len(weights)
        error = math.sqrt(((totals - centre * weights) ** 2).sum() * draws / (draws - 1)) / weights.sum()
        reach = _t(draws - 1) * error
        return Estimate(value, float(min(value, centre - reach)), float(max(value, centre + reach)))

    def _wilson(self, hits: Values) -> Estimate:
        share, draws = sum(hits) / len(hits), self._weights.sum() ** 2 / (self._weights**2).sum()
        centre = (draws * share + _Z**2 / 2) / (draws + _Z**2)
        reach = _Z * math.sqrt(draws * share * (1 - share) + _Z**2 / 4) / (draws + _Z**2)
        return Estimate(share, max(0.0, float(centre - reach)), min(1.0, float(centre + reach)))

    def _by_draw(self, values: Values | NDArray[numpy.float64]) -> NDArray[numpy.float64]:
        return numpy.bincount(self._draws, numpy.asarray(values, float))

    def _compared(
        self,
        label: str,
        unit: Literal["number", "share"],
        base: Estimate,
        tuned: Estimate,
        change: Estimate,
        better: int,
    ) -> Comparison:
        is_clear = change.low is not None and change.high is not None and (change.low > 0 or change.high < 0)
        verdict: Literal["better", "worse"] = "better" if change.value * better > 0 else "worse"
        return Comparison(label, unit, len(self._draws), base, tuned, change, verdict if is_clear else "within noise")


def _t(degrees: int) -> float:
    return _T_OF_ONE if degrees == 1 else sum(term / degrees**power for power, term in enumerate(_T_SERIES))
