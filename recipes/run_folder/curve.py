"""curve.json: the held-out scores along a run, group of rows by group, from which a change gets its interval."""

from __future__ import annotations

import math
from collections.abc import Container
from pathlib import Path

from pydantic import BaseModel, ValidationError

from recipes.run_folder.durable import write_whole

CURVE = "curve.json"
DAMAGE = math.log(2)  # the rise in the chosen replies' loss at which their perplexity has doubled
SLIGHT_DAMAGE = math.log(1.25)  # replies are often evasive well before that, so a damaged run goes back this far
_MANY_EXACT = 0.25  # of the replies. Free text never comes near that


class Curve(BaseModel, defer_build=True, ser_json_inf_nan="strings"):
    weights: list[float] = []  # of each group: the tokens or rows that its loss is a mean of
    sums: dict[int, list[float]] = {}  # by step: each group's loss, times its weight
    # Where a run learns to give the rows' replies:
    rows: list[float] = []  # of each group
    exact_matches: dict[int, list[float]] = {}  # by step: each group's rows whose greedy reply is the reference
    # Where it learns preferences:
    chosen_losses: dict[int, float] = {}  # by step: the loss of the chosen replies, in nats a token

    def loss(self, step: int) -> float:
        return sum(self.sums[step]) / sum(self.weights)

    def exact_match(self, step: int) -> float:
        return sum(self.exact_matches[step]) / sum(self.rows)

    @property
    def has_right_answers(self) -> bool:
        """Whether replies are right or wrong, as labels, fields and numbers are. Exact match then ranks the points."""
        if self.exact_matches.keys() != self.sums.keys():
            return False
        return any(self.exact_match(step) >= _MANY_EXACT for step in self.exact_matches)

    def is_damaged(self, step: int) -> bool:
        """Whether the chosen replies have become much less likely than they were before the first step."""
        return self._damage(step) >= DAMAGE

    def ranked(self, among: Container[int] | None = None) -> list[int]:
        """The sound steps, the best first: by exact match where replies are right or wrong, and then by the loss."""
        ends_damaged = self.is_damaged(max(self.sums, default=0))
        steps = self._sound_by_loss(among, SLIGHT_DAMAGE if ends_damaged else DAMAGE)
        if self.has_right_answers:
            return sorted(steps, key=lambda step: -self.exact_match(step))
        return steps

    def best(self, among: Container[int] | None = None) -> int | None:
        return next(iter(self.ranked(among)), None)

    def worth_keeping(self, among: Container[int]) -> set[int]:
        """The steps that may turn out the best. Only the run's end shows by which of these rules."""
        rankings = self.ranked(among), self._sound_by_loss(among, DAMAGE), self._sound_by_loss(among, SLIGHT_DAMAGE)
        return {steps[0] for steps in rankings if steps}

    def forget_after(self, last: int) -> None:
        for by_step in (self.sums, self.exact_matches, self.chosen_losses):
            for step in [step for step in by_step if step > last]:
                del by_step[step]

    def _sound_by_loss(self, among: Container[int] | None, most_damage: float) -> list[int]:
        steps = (step for step in self.sums if among is None or step in among)
        sound = (step for step in steps if math.isfinite(self.loss(step)) and self._damage(step) < most_damage)
        return sorted(sound, key=self.loss)

    def _damage(self, step: int) -> float:
        if not {0, step} <= self.chosen_losses.keys():
            return 0.0
        return self.chosen_losses[step] - self.chosen_losses[0]


def read_curve(folder: Path) -> Curve:
    """Empty for a run that an earlier release began."""
    try:
        return Curve.model_validate_json((folder / CURVE).read_bytes())
    except (OSError, ValidationError):
        return Curve()


def write_curve(folder: Path, curve: Curve) -> None:
    write_whole(folder / CURVE, curve.model_dump_json() + "\n")
