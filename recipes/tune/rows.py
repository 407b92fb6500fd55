"""The rows of the trials. Validation rows rank them, and no trial is scored on a test row.

The test rows are those that an ordinary run holds out. The validation rows come out of that run's training rows.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from recipes.core.config import BATCH_SIZE
from recipes.core.defaults import LARGEST_HELD_OUT_SHARE
from recipes.core.errors import UserError
from recipes.core.run import PreparedData, Run
from recipes.pipeline.preparation import prepare
from recipes.planning.planner import Planner
from recipes.run_folder.earlier_run import Start
from recipes.run_folder.schema import RunRecord

_FEWEST_VALIDATION_ROWS = 10  # unless fewer are asked for


def prepare_for_trials(
    start: Start, planner: Planner, default: Run, validation_rows: int | None
) -> tuple[Run, RunRecord]:
    """Return the run of the default settings with validation rows in place of its test rows, and its record.

    Its tokens come from the cache, where preparing `default` has left them. Its batch size is that of `default`.
    """
    if default.data.held_out is None:
        raise UserError(
            "tune needs held-out rows to judge by, and this run has none. "
            "Give more rows, or set dataset.eval_rows or dataset.eval_path."
        )
    test_prompts = default.data.prompts.held_out
    if default.config.dataset.eval_path or default.config.dataset.eval_split:
        left_out = ()
    else:
        left_out = tuple(test_prompts.tolist())
        validation_rows = validation_rows or len(test_prompts)

    values: dict[str, Any] = {
        "dataset.eval_path": None,
        "dataset.eval_split": None,
        "dataset.eval_fraction": "auto",
        "dataset.eval_rows": validation_rows,
        BATCH_SIZE: default.config.train.batch_size,
        "automatic": start.config.automatic - {BATCH_SIZE},
        "same_rows_as": None,
    }
    _check_rows_are_left(default.data, validation_rows)
    config = start.config.with_values(values)
    start = replace(start, config=config, left_out_prompts=left_out)
    run, record = prepare(start, replace(planner, config=config), table=None, job=None)
    _check_validation_rows(run.data, asked=validation_rows or _FEWEST_VALIDATION_ROWS)
    return run, record


def _check_rows_are_left(ordinary: PreparedData, validation_rows: int | None) -> None:
    """Raise `UserError` if so many validation rows would be all of the ordinary run's training rows."""
    training_rows = len(ordinary.in_file_order) - len(ordinary.prompts.held_out)
    if validation_rows and validation_rows >= training_rows:
        raise UserError(
            f"{validation_rows:,} validation rows would leave the trials none to train on. "
            f"Set validation_rows={max(1, int(LARGEST_HELD_OUT_SHARE * training_rows))}, or give more rows."
        )


def _check_validation_rows(data: PreparedData, asked: int) -> None:
    """Raise `UserError` if the validation rows are far fewer than were asked for, and too few to rank by."""
    found = len(data.prompts.held_out)
    if found >= min(_FEWEST_VALIDATION_ROWS, asked / 2):
        return
    cause = "there are too few different prompts"
    if len(data.prompts.earlier.digests):
        cause = "an earlier stage was trained on most of these prompts"
    raise UserError(
        f"the trials cannot be ranked on {found} validation rows. No more can be held out beside the test rows, "
        f"since {cause}. Give more rows with new prompts."
    )
