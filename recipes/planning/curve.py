"""After which steps the held-out rows are scored. That is reckoned, not timed, so it is the same on any devices."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from recipes.core.rows import RowKind
from recipes.core.run import Run
from recipes.planning.micro_batches import width
from recipes.planning.step_order import StepOrder

if TYPE_CHECKING:
    from datasets import Dataset

_SHARE_OF_THE_RUN, _MOST_POINTS, _STEPS_A_POINT = 0.085, 10, 4
_EARLY = 1.6  # a run that meets its rows again may turn soon, so its points are closer at the start
_MANY_EPOCHS, _FEWEST_POINTS = 3, 3
_GROUPS, _ROWS_MEASURED = 12, 100
# What things cost, in tokens of training.
_START, _TOKEN_SCORED, _GROUP_SCORED, _SAVE, _SAVE_OF_ALL_WEIGHTS = 6000, 0.45, 25, 100, 100_000


def scoring_order(rows: int, batch_size: int) -> StepOrder:
    """A trainer gives one loss for the rows that it scores together. An interval needs several, so few go in groups."""
    return StepOrder(rows, max(1, min(batch_size, math.ceil(rows / _GROUPS))))


def curve_steps(run: Run) -> set[int]:
    """Between the first step and the last. With `train.eval_strategy`, the user has chosen them."""
    if run.data.held_out is None or run.config.trainer_settings.get("eval_strategy", "no") != "no":
        return set()
    asked, steps = run.config.curve_points, run.steps
    count = _usual_count(run) if asked == "auto" else min(asked, steps - 1)
    if asked != "auto" or steps <= run.steps_per_epoch:
        return {steps * point // (count + 1) for point in range(1, count + 1)}
    return {math.ceil(steps * (point / (count + 1)) ** _EARLY) for point in range(1, count + 1)}


def _usual_count(run: Run) -> int:
    count = _affordable(run)
    if run.steps >= _MANY_EPOCHS * run.steps_per_epoch:  # such a run may overfit, and needs a point to go back to
        count = max(count, _FEWEST_POINTS)
    return min(count, _MOST_POINTS, run.steps // _STEPS_A_POINT)


def _affordable(run: Run) -> int:
    train, held_out, batch_size = run.data.train, run.data.held_out, run.config.train.batch_size
    assert held_out is not None
    training = _tokens(train, run.recipe.rows) * run.steps / run.steps_per_epoch
    groups = len(scoring_order(len(held_out), batch_size))
    scoring = _TOKEN_SCORED * _tokens(held_out, run.recipe.rows) + _GROUP_SCORED * groups
    # The points choose the model, so the devices must not change them. Saving all weights is slow beside a GPU's
    # steps, and is worth that only in a run that meets its rows again.
    is_save_cheap = run.config.adapter.enabled or run.steps > run.steps_per_epoch
    point = scoring + (_SAVE if is_save_cheap else _SAVE_OF_ALL_WEIGHTS)
    return int(_SHARE_OF_THE_RUN * (_START + training + 2 * scoring) / point)


def _tokens(rows: Dataset, kind: RowKind) -> float:
    some = range(0, len(rows), math.ceil(len(rows) / _ROWS_MEASURED))
    return len(rows) * sum(width(kind.parts(rows[index]), "flat") for index in some) / len(some)
