"""The figure that a sweep ranks its jobs by, as `objective=` names it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

from recipes.config.recipes import find_recipe
from recipes.core.config import RECIPES
from recipes.core.errors import UserError, did_you_mean
from recipes.run_folder.curve import read_curve
from recipes.run_folder.schema import RunOutline, Summary

AUTO = "auto"  # stands for the figure that the recipe is ranked by
CHANCE_ACCURACY = 0.5  # of a model that ranks pairs at random


@dataclass(frozen=True)
class _Figure:
    """One of the figures that a finished run stores without any plugin."""

    label: str
    higher_is_better: bool
    number_format: str = ".4f"
    is_held_out: bool = True  # whether it is measured on the held-out rows


_OUR_FIGURES = {
    "loss": _Figure("held-out loss", False),
    "token_accuracy": _Figure("token accuracy", True, ".1%"),
    "exact_match": _Figure("exact match", True, ".1%"),
    "reward_accuracy": _Figure("reward accuracy", True, ".1%"),
    "reward_margin": _Figure("reward margin", True),
    "reward": _Figure("held-out reward", True),
    "drift": _Figure("drift", False, is_held_out=False),
    "tokens_per_second": _Figure("tokens a second", True, ",.0f", is_held_out=False),
    "peak_memory_gib": _Figure("peak GiB", False, ".2f", is_held_out=False),
}


@dataclass(frozen=True)
class Objective:
    """A figure of a finished run, and the direction in which it gets better."""

    name: str
    higher_is_better: bool

    def __str__(self) -> str:
        """Return the objective as a value of `objective=`, with its direction."""
        direction = "max" if self.higher_is_better else "min"
        return f"{direction}:{self.name}"

    @property
    def label(self) -> str:
        """The figure's name for the user. It tells the direction, unless that is the usual one of a figure of ours."""
        ours = _OUR_FIGURES.get(self.name)
        if ours and ours.higher_is_better == self.higher_is_better:
            return ours.label
        direction = "higher" if self.higher_is_better else "lower"
        return f"{self._figure.label} ({direction} is better)"

    @property
    def is_held_out(self) -> bool:
        """Whether the figure is measured on the held-out rows, so that it depends on which rows those are."""
        return self._figure.is_held_out

    @property
    def is_share(self) -> bool:
        return self._figure.number_format.endswith("%")

    @property
    def _figure(self) -> _Figure:
        return _OUR_FIGURES.get(self.name) or _Figure(self.name, self.higher_is_better, ".5g")

    def show(self, value: float) -> str:
        """Return a value of the figure as a table shows it."""
        return format(value, self._figure.number_format)

    def cost(self, value: float) -> float:
        """Return a value of the figure with the sign that makes the lowest the best."""
        return -value if self.higher_is_better else value

    def score_for_sweeper(self, summary: Summary) -> float | None:
        """Return the figure that a finished job hands to Hydra's sweeper, or None if the job has no finite one."""
        if self.name == "reward_accuracy" and summary.margins_near_zero:
            return CHANCE_ACCURACY  # the margins are too small for the measured accuracy to count
        folder = Path(summary.output_dir) if summary.output_dir else None
        return stored_figures(summary, folder).get(self.name)


def stored_figures(summary: Summary, folder: Path | None) -> dict[str, float]:
    """Return, by name, every finite figure of a finished run that an objective may name.

    The held-out figures are those of the weights in model/. A score that a plugin logged comes before a figure of
    ours with the same name.
    """
    figures = dict(summary.eval_after or {})
    if folder:
        figures.setdefault("exact_match", _exact_match(folder, summary.step_of_model))
    figures.setdefault("drift", summary.drift)
    figures.setdefault("tokens_per_second", summary.tokens_per_second)
    figures.setdefault("peak_memory_gib", max((rank.peak_memory_gib for rank in summary.ranks), default=None))
    return {name: value for name, value in figures.items() if value is not None and math.isfinite(value)}


def _exact_match(folder: Path, step: int) -> float | None:
    """Return the share of held-out rows that a run answered exactly at a step, if its curve has that."""
    curve = read_curve(folder)
    if step not in curve.exact_matches or not sum(curve.rows):
        return None
    return curve.exact_match(step)


def recorded_ranked_by(outline: RunOutline) -> str | None:
    """Return the name of the figure that ranks a stored run's recipe, if that is known. No user's recipe is run."""
    if outline.ranked_by:
        return outline.ranked_by
    if outline.recipe in RECIPES:
        return find_recipe(outline.recipe).ranked_by
    return None


def parse_objective(text: str, ranked_by: str, *, higher_is_better: bool | None = None) -> Objective:
    """Return the objective that `objective=TEXT` names: `auto`, a figure, or a figure after `max:` or `min:`.

    `ranked_by` is the figure that `auto` stands for. `higher_is_better` is the direction to take for a figure of the
    user's own that comes without one. Raise `UserError` if the direction is unknown.
    """
    direction, _, name = text.partition(":")
    if direction in ("max", "min") and name:
        return Objective(name, direction == "max")
    if direction in ("max", "min", ""):
        raise UserError(f"objective={text} names no figure. Give one, as in objective=loss or objective=max:NAME.")

    name = ranked_by if text == AUTO else text
    if text == "accuracy" and higher_is_better is None:  # as a run's closing lines call it
        name = "exact_match"
    if name in _OUR_FIGURES:
        return Objective(name, _OUR_FIGURES[name].higher_is_better)
    if higher_is_better is None:
        raise UserError(
            f"objective={name} is not one of {', '.join(_OUR_FIGURES)}.{did_you_mean(name, _OUR_FIGURES)} "
            f"For a figure of your own, say which way is better: objective=max:{name} or objective=min:{name}."
        )
    return Objective(name, higher_is_better)


def as_typed(name: str) -> str:
    """Return the value of `objective=` that ranks by a figure. For a figure that is not ours, it takes the highest."""
    return name if name in _OUR_FIGURES else f"max:{name}"
