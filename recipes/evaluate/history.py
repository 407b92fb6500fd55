"""What a run leaves to be judged by, and how its scores changed between two steps."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recipes.core.figures import LOSS, MainFigure
from recipes.evaluate.intervals import Estimate, Sample
from recipes.run_folder.curve import Curve

LEAST_CHANGE = 0.02  # the share of the loss below which a change is not worth telling
_MARGIN_PER_POINT = 0.18  # times the log of the number of scored steps, which comes close to Bonferroni's correction
_FAR_SHARE = 0.25
_FAR_AT_LEAST = 0.2


@dataclass(frozen=True)
class TrainingHistory:
    """A run's held-out curve and training log. A main figure that should rise counts as a loss with its sign turned."""

    curve: Curve
    prompts: Sequence[int]  # a digest for each of the curve's groups
    log: Sequence[Mapping[str, Any]]
    steps: int
    held_out_rows: int
    epochs: float
    main_figure: MainFigure = LOSS
    drift: float | None = None
    # In a preference run: how far the chosen replies' loss has risen in the last training steps, in nats a token.
    training_damage: float = 0.0
    has_exact_replies: bool = False  # whether the data's replies are right or wrong, however few the model gets right

    @property
    def shows_exact_match(self) -> bool:
        """Whether exact match was measured at every step, and is a figure that the task's user cares about."""
        is_measured = self.curve.exact_matches.keys() == self.curve.sums.keys()
        return is_measured and (self.has_exact_replies or self.curve.has_right_answers)

    @property
    def has_both_ends(self) -> bool:
        """Whether the held-out rows were scored both before the first step and after the last."""
        return 0 in self.curve.sums and self.steps in self.curve.sums

    def loss_change(self, first: int, last: int) -> Estimate:
        """Return the held-out loss's change between two steps: as a share of the first, if the figure is relative."""
        scale = 1.0
        if self.main_figure.is_relative and self.curve.loss(first) != 0:
            scale = abs(self.curve.loss(first))

        sums = self.curve.sums
        changes = [after - before for before, after in zip(sums[first], sums[last], strict=True)]
        return Sample(self.prompts, self.curve.weights).mean(changes).transformed(lambda change: change / scale)

    def exact_match_change(self, first: int, last: int) -> Estimate:
        """Return the change in held-out exact match between two steps.

        One made-up row that gained and one that lost are counted too, so that a few rows that agree are no certainty.
        """
        matches = self.curve.exact_matches
        gains = [after - before for before, after in zip(matches[first], matches[last], strict=True)]
        return Sample(self.prompts, self.curve.rows, are_groups=True).mean(gains, with_pseudocounts=True)

    def better_steps(self) -> list[int]:
        """Return the steps whose weights are better than the last ones beyond noise, the best first. 0 is the start."""
        if not self.has_both_ends:
            return []
        ranked = self.curve.ranked()
        if self.steps not in ranked:  # the last weights are damaged, or their loss is not finite
            return ranked
        return [step for step in ranked if step < self.steps and self._beats_the_last_step(step)]

    def ends_far_worse(self) -> bool:
        """Return whether the last weights are far worse on the held-out rows than the first, and beyond noise."""
        curve = self.curve
        if curve.has_right_answers:
            if curve.exact_match(self.steps) >= curve.exact_match(0):
                return False
            if curve.exact_match(self.steps) <= curve.exact_match(0) - _FAR_SHARE:
                return self.exact_match_change(0, self.steps).is_significant
        return is_far_above(curve.loss(self.steps), curve.loss(0)) and self.loss_change(0, self.steps).is_significant

    def training_loss(self, step: int) -> float:
        """Return the mean training loss over the tenth of the run before a step, or else the last one logged by then.

        At step 0 that is the first step's loss. If none was logged so early, the held-out loss at step 0 stands in.
        """
        losses = {}
        for entry in self.log:
            value = entry.get(self.main_figure.name)
            if value is not None:
                losses[entry["step"]] = self.main_figure.sign * value

        earlier = [logged for logged in losses if logged <= max(step, 1)]
        recent = [logged for logged in earlier if logged > step - self.steps / 10]
        if recent:
            return statistics.mean(losses[logged] for logged in recent)
        if earlier:
            return losses[earlier[-1]]
        if 0 in self.curve.sums:
            return self.curve.loss(0)
        return next(iter(losses.values()), math.nan)

    def learning_rate_share_after(self, step: int) -> float:
        """Return the share of the run's summed learning rate that came after a step, or else the share of its steps."""
        rates = {entry["step"]: entry["learning_rate"] for entry in self.log if entry.get("learning_rate")}
        if not rates:
            return 1 - step / self.steps
        return sum(rate for logged, rate in rates.items() if logged > step) / sum(rates.values())

    def _beats_the_last_step(self, step: int) -> bool:
        """Return whether a step's held-out scores are better than the last step's by more than luck.

        A classifier's loss often rises while more of its answers come right, and its last weights are then best.
        """
        curve = self.curve
        if curve.has_right_answers:
            if curve.exact_match(step) < curve.exact_match(self.steps):
                return False
            if self._is_more_than_luck(self.exact_match_change(self.steps, step)):
                return True
        return self._is_more_than_luck(self.loss_change(step, self.steps))

    def _is_more_than_luck(self, lead: Estimate) -> bool:
        """Return whether a step's lead over the last step is large and sure enough to count.

        A run with many scored steps has more chances of a lead by luck, so the interval must lie further above 0.
        """
        if lead.low is None or lead.value < LEAST_CHANGE:
            return False
        half_width = lead.value - lead.low
        return lead.low > _MARGIN_PER_POINT * math.log(len(self.curve.sums) - 1) * half_width


def is_far_above(loss: float, first: float) -> bool:
    """Return whether a loss is above the first one by a quarter, and by enough to matter where the first was tiny."""
    return loss - first >= max(_FAR_SHARE * abs(first), _FAR_AT_LEAST)
