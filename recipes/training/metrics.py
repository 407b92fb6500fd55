"""The metrics that a run logs, and metrics.jsonl: one object per logged step, with any held-out scores of that step."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from recipes.core.errors import UserError
from recipes.distributed.group import from_all_ranks
from recipes.run_folder.folder import to_json


def added_by_callbacks(metrics: dict[str, Any], logged: list[dict[str, Any]], prefix: str) -> dict[str, float]:
    """Return the numbers among an evaluation's metrics that are in none of its `logged` entries, named with `prefix`.

    The trainer logs before it calls `on_evaluate`, so these are what callbacks added there. A callback may add one on
    one rank alone, so each comes from the first rank that has it. All ranks call this together.
    """
    logged_names = {name for entry in logged for name in entry}
    own = {}
    for name, value in metrics.items():
        if name not in logged_names and _is_one_number(value):
            own[prefix + name.removeprefix(prefix)] = float(value)

    added = {}
    for of_rank in reversed(from_all_ranks(own)):
        added.update(of_rank)
    return {name: value for name, value in added.items() if name not in logged_names}


def check_metric_for_best_model(name: str | None, metrics: Mapping[str, float]) -> None:
    """Raise `UserError` if `train.metric_for_best_model` names none of an evaluation's metrics."""
    if not name or "eval_" + name.removeprefix("eval_") in metrics:
        return
    known = ", ".join(metric.removeprefix("eval_") for metric in metrics if metric.startswith("eval_"))
    raise UserError(f"train.metric_for_best_model={name} is not a metric. Use one of {known}.")


class LogLastStep(TrainerCallback):
    """Has the last step logged. The trainer would leave out the steps after the last multiple of `logging_steps`."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop:
            control.should_log = True


class MetricsFile(TrainerCallback):
    """Writes metrics.jsonl. A step may be logged several times, and its line is then rewritten with all of them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last_entry: dict[str, Any] = {}
        self._last_line_offset = 0
        self._size = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Write the file anew from the checkpoint's log, since the steps after a checkpoint are taken again."""
        self._path.unlink(missing_ok=True)
        for entry in state.log_history:
            self._write(entry)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        self._write({**logs, "step": state.global_step})

    def _write(self, entry: dict[str, Any]) -> None:
        """Append a line for a new step, or merge the entry into the last line if that is of the same step."""
        if "train_runtime" in entry:  # the trainer's closing totals, which summary.json has
            return
        if self._last_entry.get("step") != entry["step"]:
            self._last_entry = {"step": entry["step"]}
            self._last_line_offset = self._size
        self._last_entry |= entry

        line = f"{to_json(self._last_entry)}\n".encode()
        with self._path.open("ab") as file:
            file.truncate(self._last_line_offset)
            file.write(line)
        self._size = self._last_line_offset + len(line)


def _is_one_number(value: Any) -> bool:
    """Return whether a value is a number, or a tensor or an array with one element."""
    if isinstance(value, Real):
        return True
    return hasattr(value, "shape") and math.prod(value.shape) == 1
