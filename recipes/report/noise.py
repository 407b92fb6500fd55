"""Measures how much a score changes with the seed, and tells a difference between groups of jobs from that noise.

The scores are fitted by least squares, as a mean for each group plus a shift for each seed: a randomised block design.
What the fit leaves over, pooled over the groups, is the noise. NumPy and SciPy are imported only when there are seeds
to compare, since every run's report imports this module.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

FALSE_ALARM_RATE = 0.05
_ROUNDING = 1e-9  # scores that differ by this share of their size are equal
_LEAST_PAIRED_DEGREES = 2  # with one degree of freedom, a difference must be 13 standard errors to count
_SAME_NOISE = 0.05  # two groups have the same noise if their residuals differ by this share of the usual size


def students_t(degrees: float, rate: float = FALSE_ALARM_RATE) -> float:
    """Return the number of standard errors that chance exceeds, in either direction, with probability `rate`."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 1 - rate / 2))


def interval_of_mean(scores: Sequence[float], resolution: float) -> tuple[float, float] | None:
    """Return the 95% interval of the mean of one group's scores, or None if there are fewer than two.

    `resolution` is as for `SeedNoise`.
    """
    if len(scores) < 2:
        return None
    deviation = max(statistics.stdev(scores), resolution / 2)
    half_width = students_t(len(scores) - 1) * deviation / math.sqrt(len(scores))
    mean = statistics.fmean(scores)
    return mean - half_width, mean + half_width


@dataclass(frozen=True)
class Difference:
    """An estimate of how far some groups' means lie above others'."""

    size: float
    standard_error: float
    degrees: float  # of freedom, of the standard error

    def threshold(self, rate: float) -> float:
        """Return the size that noise alone exceeds with probability `rate`."""
        return students_t(self.degrees, rate) * self.standard_error

    def is_clear(self, rate: float) -> bool:
        return abs(self.size) > self.threshold(rate)


class SeedNoise:
    """The noise in the scores of several groups, each of which is given by seed. One must have two seeds or more.

    `resolution` is the least step by which a score can change, such as 1/30 for an accuracy on 30 rows. Seeds that
    give the very same coarse score do not show that there is no noise.
    """

    def __init__(self, scores: Mapping[Any, Mapping[Any, float]], resolution: float = 0.0) -> None:
        import numpy

        self._groups = list(scores)
        cells = [(group, seed) for group in scores for seed in scores[group]]
        values = numpy.array([scores[group][seed] for group, seed in cells])
        in_group = _indicators([group for group, _ in cells])
        self._values = values - values.mean()
        self._seed_matrix = _indicators([seed for _, seed in cells])
        least_variance = max(resolution**2 / 4, (_ROUNDING * abs(values).max()) ** 2)

        # Seeds are paired only if shared seeds connect all the groups, and leave enough to measure the noise by.
        paired_design = numpy.hstack([in_group, self._seed_matrix[:, 1:]])
        is_connected = numpy.linalg.matrix_rank(paired_design) == paired_design.shape[1]
        designs = [in_group]
        if is_connected and len(cells) > paired_design.shape[1]:
            designs.insert(0, paired_design)

        # A group with one seed, or a seed that one group has, leaves no residual and so says nothing of the noise.
        repeated = numpy.ix_(in_group.sum(axis=0) > 1, self._seed_matrix.sum(axis=0) > 1)

        for design in designs:
            solver = numpy.linalg.pinv(design)
            self._group_weights = solver[: len(scores)]  # each row weighs the scores into one group's mean
            self._residuals = self._values - design @ (solver @ self._values)
            self._degrees = float(len(cells) - design.shape[1])
            self._variance = max(float(self._residuals @ self._residuals) / self._degrees, least_variance)
            if self._variance > least_variance:
                by_group_and_seed = in_group.T @ (self._seed_matrix * self._residuals[:, None])
                if design is paired_design:
                    by_group_and_seed = by_group_and_seed[repeated]
                share = _independent_share(by_group_and_seed, is_paired=design is paired_design)
                self._degrees = max(1.0, self._degrees * share)
            if round(self._degrees, 6) >= _LEAST_PAIRED_DEGREES:
                break

        # The standard deviation of one job's score from seed to seed, with the shift that all groups share.
        squares = sum(len(group) * statistics.pvariance(group.values()) for group in scores.values())
        self.spread = math.sqrt(max(squares / (len(cells) - len(scores)), least_variance))

    def difference(self, weights: Mapping[Any, float]) -> Difference:
        """Return the sum of the groups' means times these weights, which must add up to 0.

        Some groups may be noisier than the rest, as with too high a learning rate. So the pooled noise gives way to
        the scatter of this very difference from seed to seed, where that is larger.
        """
        score_weights = [weights.get(group, 0.0) for group in self._groups] @ self._group_weights
        pooled = self._variance * float(score_weights @ score_weights)

        by_seed = (score_weights * self._residuals) @ self._seed_matrix
        own = float(by_seed @ by_seed) * len(by_seed) / (len(by_seed) - 1)
        return Difference(float(score_weights @ self._values), math.sqrt(max(pooled, own)), self._degrees)


def _indicators(labels: Sequence[Hashable]) -> Any:
    """Return a matrix with a row for each label and a column for each distinct one, which is 1 where they match."""
    import numpy

    columns = {label: index for index, label in enumerate(dict.fromkeys(labels))}
    return numpy.eye(len(columns))[[columns[label] for label in labels]]


def _independent_share(residuals: Any, *, is_paired: bool) -> float:
    """Return the share of the degrees of freedom that counts, given the residuals by group (rows) and seed (columns).

    A setting with next to no effect repeats the other groups' noise, which is no further evidence of its size.
    """
    sizes = (residuals**2).sum(axis=1)
    tolerance = _SAME_NOISE**2 * sizes.mean()
    rows = residuals[sizes > tolerance]
    repeats = sum(((rows[:index] - row) ** 2).sum(axis=1).min() < tolerance for index, row in enumerate(rows) if index)
    if not is_paired:
        return 1 - repeats / len(rows)
    return min(1 - repeats / max(1, len(rows) - 1), _sphericity(residuals))


def _sphericity(residuals: Any) -> float:
    """Return Huynh and Feldt's epsilon, which is below 1 if some groups are noisier than others, or move together."""
    group_count, seed_count = residuals.shape
    products = residuals.T @ residuals
    dimensions = float(products.trace() ** 2 / (products * products).sum())
    room = seed_count - 1 - dimensions
    if group_count < 3 or room < 1e-6:
        return 1.0
    corrected = max(1.0, (seed_count * dimensions - 2) / room)
    return min(1.0, corrected / (group_count - 1))
