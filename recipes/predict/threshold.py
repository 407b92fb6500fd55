"""Picks the lowest probability above which a model's answers can be promised to have some accuracy.

Each threshold gets an exact binomial test: are its right answers too many, beside its wrong ones, for an accuracy below
the promised one? With many thresholds to try, one may pass by luck. So all tests share one level, which is lowered
until the chance that any of them passes is `risk`, as Pocock's boundary does for the looks at a clinical trial.

That chance is computed for a model that has just the promised accuracy at every threshold, which is the worst case: a
threshold that falls short of it gathers wrong answers at least as fast, for each right one. So the promise assumes
only that the rows are independent, and like those to come. The probabilities need not be calibrated, nor even rise
with the accuracy.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from recipes.answers.coverage import Covered

RISK = 0.05  # the chance of a promise that does not hold
MOST_ROWS_ASKED_FOR = 20_000
_GROWTH_OF_WRONG_COUNTS = 1.05  # from one pass mark to the next, so that many rows need few marks
_BISECTIONS = 14
_ALLOWANCE_FOR_LUCK = 0.25  # wrong answers. Without it, the rows that are asked for fall short half of the time
_USUAL_ACCURACIES = (0.99, 0.98, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5)


class PassMark(NamedTuple):
    """A threshold passes if it covers at least `right` right answers, and at most `wrong` wrong ones."""

    right: int
    wrong: int


def pick_threshold(curve: Sequence[Covered], accuracy: float, risk: float = RISK) -> Covered | None:
    """Return the point of a coverage curve with the most answers for which `accuracy` can be promised, if any can."""
    marks = pass_marks(curve[-1].rows, accuracy, risk)
    for point in reversed(curve):
        if _passes(point.right, point.wrong, marks):
            return point
    return None


def highest_promise(curve: Sequence[Covered], risk: float) -> float | None:
    """Return the highest of some round accuracies that these answers can promise, if they can promise any."""
    for accuracy in _USUAL_ACCURACIES:
        if pick_threshold(curve, accuracy, risk):
            return accuracy
    return None


def rows_needed(curve: Sequence[Covered], accuracy: float, risk: float) -> int | None:
    """Estimate how many rows that fare like these would promise `accuracy`. Return None if no likely number would.

    Each threshold is taken to be a little worse than it was here, since the best of many thresholds was partly lucky.
    """
    rows = curve[-1].rows

    def is_enough(size: int) -> bool:
        marks = pass_marks(size, accuracy, risk)
        scale = size / rows
        return any(_passes(scale * point.right, scale * (point.wrong + _ALLOWANCE_FOR_LUCK), marks) for point in curve)

    sizes = range(10 * (rows // 10 + 1), MOST_ROWS_ASKED_FOR + 1, 10)
    position = bisect.bisect_left(sizes, True, key=is_enough)
    if position == len(sizes):
        return None
    return sizes[position]


@functools.lru_cache(maxsize=256)
def pass_marks(rows: int, accuracy: float, risk: float) -> tuple[PassMark, ...]:
    """Return the most lenient marks that so many rows pass by luck with a chance of at most `risk`, in rising order."""
    safe_level = 0.0
    unsafe_level = 2 * risk
    safe_marks: tuple[PassMark, ...] = ()
    for _ in range(_BISECTIONS):
        level = (safe_level + unsafe_level) / 2
        marks = _marks_at_level(rows, accuracy, level)
        if _chance_of_passing(marks, accuracy) <= risk:
            safe_level = level
            safe_marks = marks
        else:
            unsafe_level = level
    return safe_marks


def _passes(right: float, wrong: float, marks: Sequence[PassMark]) -> bool:
    """Return whether so many right and wrong answers meet any of the marks."""
    position = bisect.bisect_left(marks, wrong, key=lambda mark: mark.wrong)
    return position < len(marks) and right >= marks[position].right


def _marks_at_level(rows: int, accuracy: float, level: float) -> tuple[PassMark, ...]:
    """Return the marks of one-sided binomial tests at `level`, as far as so many rows can reach them."""
    from scipy.stats import nbinom

    wrong_counts = [0]
    while wrong_counts[-1] < rows * (1 - accuracy):
        wrong_counts.append(max(wrong_counts[-1] + 1, math.floor(wrong_counts[-1] * _GROWTH_OF_WRONG_COUNTS)))

    # The number of right answers that come before one wrong answer too many has a negative binomial distribution.
    right_by_luck = nbinom.isf(level, [wrong + 1 for wrong in wrong_counts], 1 - accuracy)
    marks = [PassMark(int(right) + 1, wrong) for right, wrong in zip(right_by_luck, wrong_counts, strict=True)]
    return tuple(mark for mark in marks if mark.right + mark.wrong <= rows)


def _chance_of_passing(marks: Sequence[PassMark], accuracy: float) -> float:
    """Return the chance that a series of answers, each right with the chance `accuracy`, meets any of the marks."""
    import numpy
    from scipy.stats import binom

    chance = 0.0
    rows = 0
    not_passed = numpy.ones(1)  # by the number of wrong answers so far, the chance of that with no mark met
    for mark in marks:
        new_rows = mark.right + mark.wrong - rows
        rows += new_rows
        new_wrong = binom.pmf(numpy.arange(new_rows + 1), new_rows, 1 - accuracy)
        not_passed = numpy.convolve(not_passed, new_wrong)[: marks[-1].wrong + 1]
        chance += not_passed[: mark.wrong + 1].sum()
        not_passed[: mark.wrong + 1] = 0
    return float(chance)
