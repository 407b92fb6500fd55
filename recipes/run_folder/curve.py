"""curve.json: a run's held-out scores at each step that was scored.

The scores are kept for each group of rows, so that a change between two steps can be given an interval.
"""

from __future__ import annotations

import math
from collections.abc import Container
from pathlib import Path

from pydantic import BaseModel, ValidationError

from recipes.run_folder.durable import write_whole

CURVE = "curve.json"
DAMAGE = math.log(2)  # the rise in the chosen replies' loss at which their perplexity has doubled
SLIGHT_DAMAGE = math.log(1.25)  # replies are often evasive well before that, so a damaged run goes back this far
_MANY_EXACT = 0.25  # a share of exact replies that free text never comes near


class Curve(BaseModel, defer_build=True, ser_json_inf_nan="strings"):
    """The content of curve.json. Each list has one number for each group of held-out rows."""

    weights: list[float] = []  # of each group: the tokens or rows that its loss is a mean of
    sums: dict[int, list[float]] = {}  # by step: each group's loss, times its weight
    # Where a run learns to give the rows' replies:
    rows: list[float] = []  # of each group
    exact_matches: dict[int, list[float]] = {}  # by step: each group's rows whose greedy reply is the reference
    # Where it learns preferences:
    chosen_losses: dict[int, float] = {}  # by step: the loss of the chosen replies, in nats a token

    def loss(self, step: int) -> float:
        """Return the mean held-out loss at a step."""
        return sum(self.sums[step]) / sum(self.weights)

    def exact_match(self, step: int) -> float:
        """Return the share of held-out rows whose greedy reply was the reference at a step."""
        return sum(self.exact_matches[step]) / sum(self.rows)

    @property
    def has_right_answers(self) -> bool:
        """Whether replies are right or wrong, as labels, fields and numbers are. Exact match then ranks the steps."""
        if self.exact_matches.keys() != self.sums.keys():
            return False
        return any(self.exact_match(step) >= _MANY_EXACT for step in self.exact_matches)

    def is_damaged(self, step: int) -> bool:
        """Return whether the chosen replies are much less likely at a step than they were before the first step."""
        return self._damage(step) >= DAMAGE

    def ranked(self, among: Container[int] | None = None) -> list[int]:
        """Return the scored steps, or those of them `among` some, with the best first and the damaged left out.

        Steps are ranked by exact match where replies are right or wrong, and then by the loss.
        """
        ends_damaged = self.is_damaged(max(self.sums, default=0))
        damage_limit = SLIGHT_DAMAGE if ends_damaged else DAMAGE
        steps = self._by_loss(among, damage_limit)
        if self.has_right_answers:
            return sorted(steps, key=lambda step: -self.exact_match(step))
        return steps

    def best(self, among: Container[int] | None = None) -> int | None:
        """Return the first step that `ranked` gives, or None if it gives none."""
        return next(iter(self.ranked(among)), None)

    def worth_keeping(self, among: Container[int]) -> set[int]:
        """Return the best step by each way of ranking, since only the end of the run shows which way will apply."""
        rankings = [self.ranked(among), self._by_loss(among, DAMAGE), self._by_loss(among, SLIGHT_DAMAGE)]
        return {steps[0] for steps in rankings if steps}

    def forget_after(self, last: int) -> None:
        """Delete the scores of every step after `last`."""
        for by_step in (self.sums, self.exact_matches, self.chosen_losses):
            for step in list(by_step):
                if step > last:
                    del by_step[step]

    def _by_loss(self, among: Container[int] | None, damage_limit: float) -> list[int]:
        """Return the steps whose loss is finite and whose damage is below the limit, the lowest loss first."""
        steps = []
        for step in self.sums:
            if among is not None and step not in among:
                continue
            if math.isfinite(self.loss(step)) and self._damage(step) < damage_limit:
                steps.append(step)
        return sorted(steps, key=self.loss)

    def _damage(self, step: int) -> float:
        """Return how far the chosen replies' loss has risen since step 0, or 0 if it was not measured at both."""
        if 0 not in self.chosen_losses or step not in self.chosen_losses:
            return 0.0
        return self.chosen_losses[step] - self.chosen_losses[0]


def read_curve(folder: Path) -> Curve:
    """Return a run's curve, or an empty one if the file is missing or damaged."""
    try:
        return Curve.model_validate_json((folder / CURVE).read_bytes())
    except (OSError, ValidationError):
        return Curve()


def write_curve(folder: Path, curve: Curve) -> None:
    write_whole(folder / CURVE, curve.model_dump_json() + "\n")
