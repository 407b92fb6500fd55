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
_MANY = 30  # draws, whose agreeing in a number is no accident
# Student's t in powers of 1/degrees (Abramowitz and Stegun, 26.7.5), which is within 1% from two degrees on.
_T_SERIES, _T_OF_ONE = (_Z, 2.372271, 2.822499, 2.555850, 1.589534), 12.706


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None  # one draw says nothing of the spread, and nor do a few that agree
    high: float | None = None

    def through(self, rising: Callable[[float], float]) -> Estimate:
        return Estimate(rising(self.value), *(None if end is None else rising(end) for end in (self.low, self.high)))

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out 0."""
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)


@dataclass(frozen=True)
class Comparison:
    label: str
    unit: Literal["number", "share"]
    rows: int
    base: Estimate
    tuned: Estimate
    change: Estimate
    verdict: Literal["better", "worse", "within noise"]

    @classmethod
    def of(
        cls, label: str, unit: Literal["number", "share"], rows: int, *estimates: Estimate, better: int = 1
    ) -> Comparison:
        """From the estimates of the base, the tuned and their change."""
        base, tuned, change = estimates
        verdict: Literal["better", "worse"] = "better" if change.value * better > 0 else "worse"
        return cls(label, unit, rows, base, tuned, change, verdict if change.is_clear else "within noise")


class Sample:
    """Rows with their prompts, and what each counts for: its tokens, or else 1."""

    def __init__(self, prompts: Sequence[Hashable], weights: Values | None = None) -> None:
        numbers: dict[Hashable, int] = {}
        self._draws = numpy.array([numbers.setdefault(prompt, len(numbers)) for prompt in prompts])
        self._weights = self._by_draw(weights or [1] * len(prompts))

    def hits_or_numbers(self, label: str, base: Values, tuned: Values, *, better: int = 1) -> Comparison:
        """For another's measure, which is taken as right or wrong where it gives only 1 and 0, and 1 is better."""
        if better > 0 and {*base, *tuned} <= {0, 1}:
            return self.hits(label, base, tuned)
        return self.numbers(label, base, tuned, better=better)

    def numbers(self, label: str, base: Values, tuned: Values, *, better: int) -> Comparison:
        """The values are each row's sums. The change is taken row by row, so that a hard row adds no noise to it."""
        change = self.mean(numpy.subtract(tuned, base, dtype=float))
        return Comparison.of(label, "number", len(base), self.mean(base), self.mean(tuned), change, better=better)

    def shares(self, label: str, base: Values, tuned: Values) -> Comparison:
        """For rows that are partly right. Where all are equally so, they are taken as right or wrong."""
        ends = [self.mean(side) if self._spreads(side) else self.wilson(side) for side in (base, tuned)]
        steps = numpy.subtract(tuned, base, dtype=float)
        change = self.mean(steps, doubts=not self._spreads(steps)).through(_between(-1, 1))
        return Comparison.of(label, "share", len(base), *(end.through(_between(0, 1)) for end in ends), change)

    def hits(self, label: str, base: Values, tuned: Values, *, chance: float | None = None) -> Comparison:
        """For rows that are right or wrong, where a few that happen to agree would look like certainty."""
        if chance is not None:  # the base model has no opinion, so it has no interval either
            change = self.wilson(tuned).through(lambda share: share - chance)
            return Comparison.of(label, "share", len(base), Estimate(sum(base) / len(base)), self.wilson(tuned), change)
        change = self.mean(numpy.subtract(tuned, base, dtype=float), doubts=True).through(_between(-1, 1))
        return Comparison.of(label, "share", len(base), self.wilson(base), self.wilson(tuned), change)

    def mean(self, sums: Values | NDArray[numpy.float64], *, doubts: bool = False) -> Estimate:
        """With doubts, the interval is as if one more draw had gained and one had lost (after Bonett and Price)."""
        totals, weights = self._by_draw(sums), self._weights
        value = float(totals.sum() / weights.sum())
        if len(weights) < 2 or not math.isfinite(value) or not (doubts or len(weights) >= _MANY or self._spreads(sums)):
            return Estimate(value)
        if doubts:
            one = weights.mean()
            totals, weights = numpy.append(totals, [one, -one]), numpy.append(weights, [one, one])
        centre, draws = totals.sum() / weights.sum(), len(weights)
        error = math.sqrt(((totals - centre * weights) ** 2).sum() * draws / (draws - 1)) / weights.sum()
        reach = _t(draws - 1) * error
        return Estimate(value, float(min(value, centre - reach)), float(max(value, centre + reach)))

    def wilson(self, hits: Values) -> Estimate:
        share, draws = float(sum(hits) / self._weights.sum()), self._weights.sum() ** 2 / (self._weights**2).sum()
        centre = (draws * share + _Z**2 / 2) / (draws + _Z**2)
        reach = _Z * math.sqrt(draws * share * (1 - share) + _Z**2 / 4) / (draws + _Z**2)
        return Estimate(share, max(0.0, float(centre - reach)), min(1.0, float(centre + reach)))

    def _by_draw(self, values: Values | NDArray[numpy.float64]) -> NDArray[numpy.float64]:
        return numpy.bincount(self._draws, numpy.asarray(values, float))

    def _spreads(self, sums: Values | NDArray[numpy.float64]) -> bool:
        totals = self._by_draw(sums)
        return not numpy.allclose(totals, self._weights * totals.sum() / self._weights.sum(), rtol=1e-9, atol=1e-12)


def ranking(label: str, good: Sequence[Values], bad: Sequence[Values]) -> Comparison:
    """How often a good row scores above a bad one, for the base and the tuned model. The interval is DeLong's."""

    def placed(scores: Values, others: Values) -> NDArray[numpy.float64]:
        ordered = numpy.sort(others)
        return (ordered.searchsorted(scores) + ordered.searchsorted(scores, "right")) / 2 / len(others)

    def estimate(*classes: NDArray[numpy.float64], doubts: tuple[float, float]) -> Estimate:
        value, widened = float(classes[0].mean()), [numpy.append(one, doubts) for one in classes]
        reach = _Z * math.sqrt(sum(one.var(ddof=1) / len(one) for one in widened))
        return Estimate(value, value - reach, value + reach)

    base, tuned = ((placed(up, down), 1 - placed(down, up)) for up, down in zip(good, bad, strict=True))
    ends = [estimate(*side, doubts=(0, 1)).through(_between(0, 1)) for side in (base, tuned)]
    if not numpy.ptp([*good[0], *bad[0]]):  # the base model ties with itself
        ends[0], change = Estimate(0.5), ends[1].through(lambda share: share - 0.5)
    else:
        change = estimate(*map(numpy.subtract, tuned, base), doubts=(-1, 1))
    return Comparison.of(label, "share", len(good[0]) + len(bad[0]), *ends, change)


def _between(least: float, most: float) -> Callable[[float], float]:
    return lambda value: min(most, max(least, value))


def _t(degrees: int) -> float:
    return _T_OF_ONE if degrees == 1 else sum(term / degrees**power for power, term in enumerate(_T_SERIES))
