"""How many answers are right among those that a model was surest of, for each threshold on its probability."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple


class Graded(NamedTuple):
    """An answer's probability, and whether the answer was right."""

    probability: float
    is_right: bool


class Covered(NamedTuple):
    """The answers whose probability is at least `threshold`."""

    threshold: float
    right: int
    wrong: int

    @property
    def rows(self) -> int:
        return self.right + self.wrong

    @property
    def accuracy(self) -> float:
        return self.right / self.rows


def coverage_curve(answers: Iterable[Graded]) -> list[Covered]:
    """Return the answers that each threshold covers, the highest threshold first. The last covers them all.

    No threshold can part answers of the same probability, so they enter together.
    """
    curve = []
    right = 0
    wrong = 0
    surest_first = sorted(answers, reverse=True)
    for probability, tied in itertools.groupby(surest_first, key=lambda answer: answer.probability):
        for answer in tied:
            if answer.is_right:
                right += 1
            else:
                wrong += 1
        curve.append(Covered(probability, right, wrong))
    return curve
