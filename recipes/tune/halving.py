"""Successive halving: many short trials, then the best third for three times as long, and so once more.

Which trial comes next depends only on the scores so far. So a search takes the same course on any number of devices,
and a search that is started again retraces its steps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from recipes.core.errors import UserError
from recipes.tune.space import FACTOR, Space, Trial

ROUNDS = 3
# The rates of the first trials, in steps from the starting rate. A small budget takes only the first few.
_FIRST_STEPS = (0, 1, -1, 2, -2)
_FEWEST_RATES = 3
_KEPT_FOR_LATER = 2  # trials of the first round, for further rates or for another rank or beta


class Trials(Protocol):
    """What trains and scores trials."""

    def train(self, trials: Sequence[Trial], round_number: int) -> None:
        """Train these trials, which do not depend on each other."""

    def ranked(self, trials: Sequence[Trial]) -> list[Trial]:
        """Return those of these trained trials that have a score, the best first."""


@dataclass(frozen=True)
class Budget:
    """The most trials of the first round, and whether the default settings have a trial beside those of the rounds."""

    first_round: int
    has_default: bool

    @classmethod
    def of(cls, trials: int, *, has_default: bool) -> Budget:
        """Return the budget with the widest first round that keeps a search within so many trials."""
        budget = cls(_FEWEST_RATES, has_default)
        if trials < budget.trials:
            raise UserError(f"trials={trials} is too few for {ROUNDS} rounds. Give trials={budget.trials} or more.")
        while cls(budget.first_round + 1, has_default).trials <= trials:
            budget = cls(budget.first_round + 1, has_default)
        return budget

    @property
    def rounds(self) -> list[int]:
        """The most trials of each round."""
        sizes = [self.first_round]
        while len(sizes) < ROUNDS:
            sizes.append(_survivors(sizes[-1]))
        return sizes

    @property
    def trials(self) -> int:
        """The most trials of the whole search."""
        if self.has_default:
            return sum(self.rounds) + 1
        return sum(self.rounds)


def search(space: Space, budget: Budget, trials: Trials) -> Trial | None:
    """Run the three rounds, and return the best trial of any round, or None if no trial has a score."""
    short, usual, long = space.lengths
    first = _first_round(space, short, budget.first_round, trials)

    second = _promoted(trials.ranked(first), _survivors(len(first)), usual)
    finalist_count = _survivors(len(second))
    if budget.has_default and space.default not in second:
        second.append(space.default)
    trials.train(second, round_number=2)

    third = _promoted(trials.ranked(second), finalist_count, long)
    trials.train(third, round_number=3)
    return next(iter(trials.ranked([*first, *second, *third])), None)


def _first_round(space: Space, length: float, size: int, trials: Trials) -> list[Trial]:
    """Find the rates that learn best in a short trial, and try other ranks or betas at those. Return all the trials."""

    def at_step(step: int) -> Trial:
        return replace(space.start, rate=space.rate(step), length=length)

    steps = list(_FIRST_STEPS[: max(_FEWEST_RATES, size - _KEPT_FOR_LATER)])
    by_rate = [at_step(step) for step in steps]
    trials.train(by_rate, round_number=1)

    while len(steps) < size:
        ranked_steps = [steps[by_rate.index(trial)] for trial in trials.ranked(by_rate)]
        step = _step_outwards(steps, ranked_steps)
        if step is None:
            break
        steps.append(step)
        by_rate.append(at_step(step))
        trials.train(by_rate[-1:], round_number=1)

    variants = [replace(trial, variant=variant) for trial in trials.ranked(by_rate) for variant in space.other_variants]
    first_round = list(dict.fromkeys([*by_rate, *variants]))[:size]
    trials.train(first_round[len(by_rate) :], round_number=1)
    return first_round


def _step_outwards(steps: Sequence[int], ranked_steps: Sequence[int]) -> int | None:
    """Return the step of the next rate to try, or None if the best rate lies between two worse ones.

    If no rate has a score, all were too high.
    """
    if not ranked_steps or ranked_steps[0] == min(steps):
        return min(steps) - 1
    if ranked_steps[0] == max(steps):
        return max(steps) + 1
    return None


def _promoted(ranked: Sequence[Trial], count: int, length: float) -> list[Trial]:
    """Return the best trials with a new length. Each rate's best comes before any rate's second.

    A short trial favours a higher rate than a long one does, so the next round should compare several rates again.
    """
    best_of_rate: dict[float, Trial] = {}
    for trial in ranked:
        best_of_rate.setdefault(trial.rate, trial)
    longer = [replace(trial, length=length) for trial in [*best_of_rate.values(), *ranked]]
    return list(dict.fromkeys(longer))[:count]


def _survivors(count: int) -> int:
    """Return how many of a round's trials go on to the next round."""
    return math.ceil(count / FACTOR)
