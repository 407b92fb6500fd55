"""Chooses the steps after which the held-out rows are scored. Each scoring is one point of the run's learning curve.

The cost of a point is estimated, not timed, so the steps are the same on any devices.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from recipes.core.rows import RowKind
from recipes.core.run import Run
from recipes.planning.micro_batches import StepOrder, row_width

if TYPE_CHECKING:
    from datasets import Dataset

_SCORING_SHARE_OF_RUN = 0.085  # what the points may cost together
_MOST_POINTS = 10
_FEWEST_STEPS_PER_POINT = 4
# A run of several epochs may begin to overfit soon, so its points lie closer together at the start.
_SPACING_EXPONENT = 1.6
# A run of this many epochs may overfit, and needs a point to go back to.
_MANY_EPOCHS = 3
_FEWEST_POINTS_IF_MANY_EPOCHS = 3

_WANTED_GROUPS = 12
_ROWS_MEASURED = 100

# What things cost, in tokens of training.
_COST_OF_STARTING = 6000
_COST_PER_SCORED_TOKEN = 0.45
_COST_PER_SCORED_GROUP = 25
_COST_OF_SAVING = 100
_COST_OF_SAVING_ALL_WEIGHTS = 100_000


def scoring_order(rows: int, batch_size: int) -> StepOrder:
    """Return the groups in which so many held-out rows are scored.

    A trainer gives one loss for each group, and a confidence interval needs several losses. So if the rows are few,
    the groups are smaller than a batch.
    """
    group_size = min(batch_size, math.ceil(rows / _WANTED_GROUPS))
    return StepOrder(rows, max(1, group_size))


def curve_steps(run: Run) -> set[int]:
    """Return the steps, between the run's start and its end, after which the held-out rows are scored.

    The set is empty if no rows are held out, or if the user has chosen the steps with `train.eval_strategy`.
    """
    if run.data.held_out is None or run.config.trainer_settings.get("eval_strategy", "no") != "no":
        return set()

    steps = run.steps
    if run.config.curve_points != "auto":
        return _evenly_spaced(steps, count=min(run.config.curve_points, steps - 1))

    count = _default_point_count(run)
    if steps <= run.steps_per_epoch:
        return _evenly_spaced(steps, count)
    return {math.ceil(steps * (point / (count + 1)) ** _SPACING_EXPONENT) for point in range(1, count + 1)}


def _evenly_spaced(steps: int, count: int) -> set[int]:
    """Return the `count` steps that divide a run of so many steps into equal parts."""
    return {steps * point // (count + 1) for point in range(1, count + 1)}


def _default_point_count(run: Run) -> int:
    """Return the number of points that `curve_points=auto` comes to."""
    count = _affordable_point_count(run)
    if run.steps >= _MANY_EPOCHS * run.steps_per_epoch:
        count = max(count, _FEWEST_POINTS_IF_MANY_EPOCHS)
    return min(count, _MOST_POINTS, run.steps // _FEWEST_STEPS_PER_POINT)


def _affordable_point_count(run: Run) -> int:
    """Return how many times the run can score its held-out rows and save, within a small share of its own cost."""
    held_out = run.data.held_out
    assert held_out is not None
    training_cost = _estimate_tokens(run.data.train, run.recipe.rows) * run.steps / run.steps_per_epoch

    groups = len(scoring_order(len(held_out), run.config.train.batch_size))
    held_out_tokens = _estimate_tokens(held_out, run.recipe.rows)
    scoring_cost = _COST_PER_SCORED_TOKEN * held_out_tokens + _COST_PER_SCORED_GROUP * groups

    # The points decide which model is kept, so the devices must not change them. Saving all weights is slow beside a
    # GPU's steps, and is worth the time only in a run of more than one epoch.
    if run.config.adapter.enabled or run.steps > run.steps_per_epoch:
        point_cost = scoring_cost + _COST_OF_SAVING
    else:
        point_cost = scoring_cost + _COST_OF_SAVING_ALL_WEIGHTS

    run_cost = _COST_OF_STARTING + training_cost + 2 * scoring_cost  # every run is scored before and after training
    return int(_SCORING_SHARE_OF_RUN * run_cost / point_cost)


def _estimate_tokens(rows: Dataset, kind: RowKind) -> float:
    """Estimate the tokens in all rows from an evenly spaced sample of them."""
    sample = range(0, len(rows), math.ceil(len(rows) / _ROWS_MEASURED))
    sample_tokens = sum(row_width(kind.parts(rows[index]), "flat") for index in sample)
    return len(rows) * sample_tokens / len(sample)
