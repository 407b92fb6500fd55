"""Means with their 95% intervals. Rows that share a prompt are not independent, so they count as one cluster."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy
from numpy.typing import NDArray

Values = Sequence[float]
Array: TypeAlias = NDArray[numpy.float64]
Unit = Literal["number", "share"]

_Z = 1.959964
_MANY_CLUSTERS = 30  # if this many all have the same mean, that is no accident
# Student's t in powers of 1/degrees (Abramowitz and Stegun, 26.7.5), which is within 1% from two degrees on.
_T_SERIES = (_Z, 2.372271, 2.822499, 2.555850, 1.589534)
_T_OF_ONE_DEGREE = 12.706


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval. One cluster says nothing of the spread, and nor do a few that agree."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def is_significant(self) -> bool:
        """Whether there is an interval, and it leaves out 0."""
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)

    def transformed(self, function: Callable[[float], float]) -> Estimate:
        """Return the estimate with a function applied to its value and its interval. The function must never fall."""
        if self.low is None or self.high is None:
            return Estimate(function(self.value))
        return Estimate(function(self.value), function(self.low), function(self.high))

    def at_least(self, least: float) -> Estimate:
        """Return the estimate with its value and the ends of its interval raised to `least` where they are below."""
        return self.transformed(lambda value: max(value, least))

    def clamped(self, least: float, most: float) -> Estimate:
        """Return the estimate with its value and the ends of its interval held between two limits."""
        return self.transformed(lambda value: min(most, max(least, value)))


@dataclass(frozen=True)
class Comparison:
    """One figure for both models, as it stands in `metrics` of the command's JSON."""

    label: str
    unit: Unit
    rows: int
    base: Estimate
    tuned: Estimate
    change: Estimate
    verdict: Literal["better", "worse", "within noise"]

    @classmethod
    def of(
        cls, label: str, unit: Unit, rows: int, base: Estimate, tuned: Estimate, change: Estimate, *, better: int = 1
    ) -> Comparison:
        """Return the comparison with the verdict that its change earns. `better` is -1 if less is better."""
        if not change.is_significant:
            return cls(label, unit, rows, base, tuned, change, "within noise")
        if change.value * better > 0:
            return cls(label, unit, rows, base, tuned, change, "better")
        return cls(label, unit, rows, base, tuned, change, "worse")


class Sample:
    """Rows that are clustered by their prompts. Its methods take a value for each row.

    A row's weight is what its value is a sum over, such as its tokens. Without `weights`, each row counts for 1.
    With `are_groups`, each value is a sum over a group of independent rows, and its weight is their number.
    """

    def __init__(self, prompts: Sequence[Hashable], weights: Values | None = None, *, are_groups: bool = False) -> None:
        self._are_groups = are_groups
        cluster_of_prompt: dict[Hashable, int] = {}
        clusters = [cluster_of_prompt.setdefault(prompt, len(cluster_of_prompt)) for prompt in prompts]
        self._cluster_of_row = numpy.array(clusters)
        self._weights = self._sum_by_cluster(weights or [1] * len(prompts))

    def compare_hits_or_means(self, label: str, base: Values, tuned: Values, *, better: int = 1) -> Comparison:
        """Compare values of an unknown kind: as hits if all are 0 or 1 and more is better, or else as numbers."""
        if better > 0 and {*base, *tuned} <= {0, 1}:
            return self.compare_hits(label, base, tuned)
        return self.compare_means(label, base, tuned, better=better)

    def compare_means(self, label: str, base: Values, tuned: Values, *, better: int) -> Comparison:
        """Compare two models' means. The change is taken row by row, so that a hard row adds no noise to it."""
        change = self.mean(numpy.subtract(tuned, base, dtype=float))
        return Comparison.of(label, "number", len(base), self.mean(base), self.mean(tuned), change, better=better)

    def compare_shares(self, label: str, base: Values, tuned: Values) -> Comparison:
        """Compare two models on rows that can be partly right. Each value is the right part of its row's weight."""
        changes = numpy.subtract(tuned, base, dtype=float)
        change = self.mean(changes, with_pseudocounts=not self._varies(changes)).clamped(-1, 1)
        return Comparison.of(label, "share", len(base), self._share(base), self._share(tuned), change)

    def compare_hits(self, label: str, base: Values, tuned: Values, *, chance: float | None = None) -> Comparison:
        """Compare two models on rows that are right or wrong, so that a few rows that agree are no certainty.

        With `chance`, the base model has no opinion and so no interval, and the change is counted from that share.
        """
        tuned_share = self.wilson(tuned)
        if chance is None:
            base_share = self.wilson(base)
            change = self.mean(numpy.subtract(tuned, base, dtype=float), with_pseudocounts=True).clamped(-1, 1)
        else:
            base_share = Estimate(sum(base) / len(base))
            change = tuned_share.transformed(lambda share: share - chance)
        return Comparison.of(label, "share", len(base), base_share, tuned_share, change)

    def mean(self, sums: Values | Array, *, with_pseudocounts: bool = False) -> Estimate:
        """Return the values' total over the weights' total, with Student's interval from the clusters' spread.

        With pseudocounts, the interval is as if one more cluster had gained and one had lost (after Bonett and Price).
        Among groups, those two are single rows.
        """
        totals = self._sum_by_cluster(sums)
        weights = self._weights
        value = float(totals.sum() / weights.sum())
        if len(weights) < 2 or not math.isfinite(value):
            return Estimate(value)

        if with_pseudocounts:
            added_weight = 1.0 if self._are_groups else weights.mean()
            totals = numpy.append(totals, [added_weight, -added_weight])
            weights = numpy.append(weights, [added_weight, added_weight])
        elif len(weights) < _MANY_CLUSTERS and not self._varies(sums):
            return Estimate(value)

        centre = totals.sum() / weights.sum()
        clusters = len(weights)
        standard_error = math.sqrt(((totals - centre * weights) ** 2).sum() * clusters / (clusters - 1)) / weights.sum()
        half_width = _students_t(clusters - 1) * standard_error
        return Estimate(value, float(min(value, centre - half_width)), float(max(value, centre + half_width)))

    def wilson(self, hits: Values) -> Estimate:
        """Return the share of hits with Wilson's interval, for the effective number of clusters."""
        rows = self._weights.sum()
        share = float(sum(hits) / rows)
        if self._are_groups:
            return wilson_interval(share, rows)
        return wilson_interval(share, rows**2 / (self._weights**2).sum())

    def _share(self, right: Values) -> Estimate:
        """Return the share that is right. If all clusters are equally right, the interval is Wilson's."""
        if self._varies(right):
            return self.mean(right).clamped(0, 1)
        return self.wilson(right).clamped(0, 1)

    def _sum_by_cluster(self, values: Values | Array) -> Array:
        return numpy.bincount(self._cluster_of_row, numpy.asarray(values, float))

    def _varies(self, sums: Values | Array) -> bool:
        """Return whether the clusters' means differ from each other by more than rounding."""
        totals = self._sum_by_cluster(sums)
        return not numpy.allclose(totals, self._weights * totals.sum() / self._weights.sum(), rtol=1e-9, atol=1e-12)


def wilson_interval(share: float, rows: float) -> Estimate:
    """Return a share of so many independent rows with Wilson's interval."""
    centre = (rows * share + _Z**2 / 2) / (rows + _Z**2)
    half_width = _Z * math.sqrt(rows * share * (1 - share) + _Z**2 / 4) / (rows + _Z**2)
    return Estimate(share, max(0.0, float(centre - half_width)), min(1.0, float(centre + half_width)))


def compare_ranking(label: str, good: Sequence[Values], bad: Sequence[Values]) -> Comparison:
    """Compare how often each model scores a good row above a bad one, which is the area under its ROC curve.

    `good` and `bad` each hold the base model's scores of such rows, and then the tuned model's.
    """
    base_good, tuned_good = good
    base_bad, tuned_bad = bad
    base_wins = _share_below(base_good, base_bad)
    base_losses = 1 - _share_below(base_bad, base_good)
    tuned_wins = _share_below(tuned_good, tuned_bad)
    tuned_losses = 1 - _share_below(tuned_bad, tuned_good)

    tuned = _delong(tuned_wins, tuned_losses, pseudocounts=(0, 1)).clamped(0, 1)
    if numpy.ptp([*base_good, *base_bad]):
        base = _delong(base_wins, base_losses, pseudocounts=(0, 1)).clamped(0, 1)
        change = _delong(tuned_wins - base_wins, tuned_losses - base_losses, pseudocounts=(-1, 1))
    else:  # the base model is its own reference, so all its scores are the same
        base = Estimate(0.5)
        change = tuned.transformed(lambda share: share - 0.5)
    return Comparison.of(label, "share", len(base_good) + len(base_bad), base, tuned, change)


def _share_below(scores: Values, others: Values) -> Array:
    """Return for each score the share of `others` that are below it. A tie counts for half."""
    ordered = numpy.sort(others)
    return (ordered.searchsorted(scores) + ordered.searchsorted(scores, "right")) / 2 / len(others)


def _delong(of_good_rows: Array, of_bad_rows: Array, *, pseudocounts: tuple[float, float]) -> Estimate:
    """Return an area under the ROC curve with DeLong's interval, from each row's share of rightly ranked pairs.

    For the interval, both kinds of rows get the two made-up values too, so that a few that agree are no certainty.
    """
    value = float(of_good_rows.mean())
    good = numpy.append(of_good_rows, pseudocounts)
    bad = numpy.append(of_bad_rows, pseudocounts)
    half_width = _Z * math.sqrt(good.var(ddof=1) / len(good) + bad.var(ddof=1) / len(bad))
    return Estimate(value, value - half_width, value + half_width)


def _students_t(degrees: int) -> float:
    """Return the number of standard errors on each side of a 95% interval with these degrees of freedom."""
    if degrees == 1:
        return _T_OF_ONE_DEGREE
    return sum(term / degrees**power for power, term in enumerate(_T_SERIES))
