"""What a run leaves to be judged by, and how its scores changed between two steps."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recipes.evaluate.intervals import Estimate, Sample
from recipes.run_folder.curve import Curve

WORTH_TELLING = 0.02  # of the loss
_FOR_EACH_POINT = 0.18  # times the log of their number, which comes close to Bonferroni's correction
_FAR_SHARE, _FAR_AT_LEAST = 0.25, 0.2


@dataclass(frozen=True)
class TrainingHistory:
    curve: Curve
    prompts: Sequence[int]  # a digest for each of the curve's groups
    log: Sequence[Mapping[str, Any]]
    steps: int
    held_out_rows: int
    epochs: float
    by_reward: bool = False  # the loss is then the reward with its sign turned
    drift: float | None = None
    # In a preference run: how far the chosen replies' loss has risen in the last training steps, in nats a token.
    training_damage: float = 0.0

    @property
    def figure(self) -> str:
        return "reward" if self.by_reward else "loss"

    @property
    def has_both_ends(self) -> bool:
        return {0, self.steps} <= self.curve.sums.keys()

    def loss_change(self, first: int, last: int) -> Estimate:
        """As a share of the loss at the first. A reward may well begin at 0, so its change is left as it is."""
        sums, scale = self.curve.sums, 1.0 if self.by_reward else abs(self.curve.loss(first)) or 1.0
        steps = [after - before for before, after in zip(sums[first], sums[last], strict=True)]
        return Sample(self.prompts, self.curve.weights).mean(steps).through(lambda change: change / scale)

    def exact_match_change(self, first: int, last: int) -> Estimate:
        """With one more row that gained and one that lost, so that a few rows that agree are no certainty."""
        matches = self.curve.exact_matches
        gains = [after - before for before, after in zip(matches[first], matches[last], strict=True)]
        return Sample([*self.prompts, "gained", "lost"], [*self.curve.rows, 1, 1]).mean([*gains, 1, -1])

    def better_steps(self) -> list[int]:
        """The steps whose weights are better than the last ones beyond noise, the best first. 0 is the start."""
        if not self.has_both_ends:
            return []
        ranked = self.curve.ranked()
        if self.steps not in ranked:  # the last weights are damaged, or their loss is not finite
            return ranked
        return [step for step in ranked if step < self.steps and self._beats_the_end(step)]

    def ends_far_worse(self) -> bool:
        """Whether the last weights are far worse on the held-out rows than the first."""
        curve, end = self.curve, self.steps
        if curve.has_right_answers and curve.exact_match(end) >= curve.exact_match(0):
            return False
        if curve.has_right_answers and curve.exact_match(end) <= curve.exact_match(0) - _FAR_SHARE:
            return self.exact_match_change(0, end).is_clear
        return is_far_above(curve.loss(end), curve.loss(0)) and self.loss_change(0, end).is_clear

    def training_loss(self, step: int) -> float:
        """Over the tenth of the run before a step. At the start it is the first step's, if that was logged alone."""
        sign = -1 if self.by_reward else 1
        losses = {entry["step"]: sign * entry[self.figure] for entry in self.log if entry.get(self.figure) is not None}
        earlier = [at for at in losses if at <= max(step, 1)]
        recent = [at for at in earlier if at > step - self.steps / 10] or earlier[-1:]
        if recent:
            return statistics.mean(losses[at] for at in recent)
        if 0 in self.curve.sums:
            return self.curve.loss(0)
        return next(iter(losses.values()), math.nan)

    def rate_left(self, step: int) -> float:
        """The share of the schedule's summed learning rate that came after a step."""
        rates = {entry["step"]: entry["learning_rate"] for entry in self.log if entry.get("learning_rate")}
        left = sum(rate for at, rate in rates.items() if at > step)
        return left / sum(rates.values()) if rates else 1 - step / self.steps

    def _beats_the_end(self, step: int) -> bool:
        """A classifier's loss often rises while more of its answers come right, and its last weights are then best."""
        curve, end = self.curve, self.steps
        if curve.has_right_answers:
            if curve.exact_match(step) < curve.exact_match(end):
                return False
            if self._is_more_than_luck(self.exact_match_change(end, step)):
                return True
        return self._is_more_than_luck(self.loss_change(step, end))

    def _is_more_than_luck(self, lead: Estimate) -> bool:
        """The best of several points is always a little lucky, so its interval must clear 0 by more."""
        if lead.low is None or lead.value < WORTH_TELLING:
            return False
        return lead.low > _FOR_EACH_POINT * math.log(len(self.curve.sums) - 1) * (lead.value - lead.low)


def is_far_above(loss: float, first: float) -> bool:
    """By a quarter, and by enough to matter where the first loss was tiny."""
    return loss - first >= max(_FAR_SHARE * abs(first), _FAR_AT_LEAST)
