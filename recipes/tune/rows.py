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
from recipes.run_folder.identity import digest_of
from recipes.run_folder.schema import RunRecord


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
    values = _settings_that_hold_out(default, validation_rows) | {
        BATCH_SIZE: default.config.train.batch_size,
        "automatic": start.config.automatic - {BATCH_SIZE},
        "same_rows_as": None,
    }
    config = start.config.with_values(values)
    run, record = prepare(replace(start, config=config), replace(planner, config=config), table=None, job=None)
    return replace(run, data=_without_test_rows(run.data, default.data)), record


def _settings_that_hold_out(default: Run, validation_rows: int | None) -> dict[str, Any]:
    """Return the settings that keep the validation rows from training, and also any test rows in the same data."""
    dataset = default.config.dataset
    test_rows = len(default.data.prompts.held_out)
    has_test_file = bool(dataset.eval_path or dataset.eval_split)
    settings = {"dataset.eval_path": None, "dataset.eval_split": None, "dataset.eval_fraction": "auto"}
    if has_test_file and validation_rows is None:
        return settings

    validation_rows = validation_rows or test_rows
    training_rows = len(default.data.in_file_order) - test_rows
    if validation_rows >= training_rows:
        raise UserError(
            f"{validation_rows:,} validation rows would leave the trials none to train on. "
            f"Set validation_rows={max(1, int(LARGEST_HELD_OUT_SHARE * training_rows))}, or give more rows."
        )
    if has_test_file:
        return settings | {"dataset.eval_rows": validation_rows}
    return settings | {"dataset.eval_rows": validation_rows + test_rows}


def _without_test_rows(data: PreparedData, ordinary: PreparedData) -> PreparedData:
    """Return the data without the held-out rows whose prompts the ordinary run holds out too."""
    import numpy

    from recipes.data.holdout import among

    kept = numpy.flatnonzero(~among(data.prompts.held_out, ordinary.prompts.held_out))
    if data.held_out is None or data.origins is None or len(kept) == 0:
        raise UserError(
            "no validation row can be held out beside the test rows, as there are too few different prompts. "
            "Give more rows, or give the test rows in dataset.eval_path."
        )
    return replace(
        data,
        held_out=data.held_out.select(kept, keep_in_memory=True),
        origins=replace(data.origins, held_out=data.origins.held_out.select(kept, keep_in_memory=True)),
        prompts=replace(data.prompts, held_out=data.prompts.held_out[kept]),
        digest=digest_of([data.digest, kept.tolist()]),
    )
