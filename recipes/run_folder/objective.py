"""The figure that a sweep ranks its jobs by, as `objective=` names it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from recipes.core.errors import UserError, did_you_mean
from recipes.run_folder.schema import Summary

AUTO = "auto"  # stands for the figure that the recipe is ranked by

# Our own figures, each with whether a higher value is better.
_HIGHER_IS_BETTER = {
    "loss": False,
    "token_accuracy": True,
    "reward_accuracy": True,
    "reward_margin": True,
}
_CHANCE_ACCURACY = 0.5  # of a model that ranks pairs at random


@dataclass(frozen=True)
class Objective:
    """A figure of a finished run, and the direction in which it gets better."""

    name: str
    higher_is_better: bool

    def __str__(self) -> str:
        """Return the objective as a value of `objective=`, with its direction."""
        direction = "max" if self.higher_is_better else "min"
        return f"{direction}:{self.name}"

    def score_for_sweeper(self, summary: Summary) -> float | None:
        """Return the figure that a finished job hands to Hydra's sweeper, or None if the job has no finite one."""
        if self.name == "reward_accuracy" and summary.margins_near_zero:
            return _CHANCE_ACCURACY  # the margins are too small for the measured accuracy to count
        score = summary.score_after(self.name)
        if score is None or not math.isfinite(score):
            return None
        return score


def parse_objective(text: str, ranked_by: str, *, higher_is_better: bool | None = None) -> Objective:
    """Return the objective that `objective=TEXT` names: `auto`, a figure, or a figure after `max:` or `min:`.

    `ranked_by` is the figure that `auto` stands for. `higher_is_better` is the direction to take for a figure of the
    user's own that comes without one. Raise `UserError` if the direction is unknown.
    """
    direction, _, name = text.partition(":")
    if direction in ("max", "min") and name:
        return Objective(name, direction == "max")

    name = ranked_by if text == AUTO else text
    higher_is_better = _HIGHER_IS_BETTER.get(name, higher_is_better)
    if higher_is_better is None:
        raise UserError(
            f"objective={name} is not one of {', '.join(_HIGHER_IS_BETTER)}.{did_you_mean(name, _HIGHER_IS_BETTER)} "
            f"For a figure of your own, say which way is better: objective=max:{name} or objective=min:{name}."
        )
    return Objective(name, higher_is_better)
