"""Writes metrics.jsonl: one object per logged step, with that step's held-out scores if it has any."""

from __future__ import annotations

import math
from numbers import Real
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from recipes.distributed.group import from_all_ranks
from recipes.run_folder.folder import to_json


def added_by_callbacks(metrics: dict[str, Any], logged: list[dict[str, Any]], prefix: str) -> dict[str, float]:
    """The numbers among the metrics that were not logged. The first rank that has one gives it to all."""
    known = {name for entry in logged for name in entry}
    mine = {
        prefix + name.removeprefix(prefix): float(value)
        for name, value in metrics.items()
        if name not in known and (isinstance(value, Real) or math.prod(getattr(value, "shape", [0])) == 1)
    }
    return {name: value for rank in reversed(from_all_ranks(mine)) for name, value in rank.items() if name not in known}


class LogLastStep(TrainerCallback):
    """The trainer would leave out the steps after the last multiple of `logging_steps`."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log |= control.should_training_stop


class MetricsFile(TrainerCallback):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._last: dict[str, Any] = {}
        self._last_begins = self._size = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """After a resume, the steps that came after the checkpoint are about to be taken again."""
        self._path.unlink(missing_ok=True)
        for entry in state.log_history:
            self._write(entry)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        self._write({**logs, "step": state.global_step})

    def _write(self, entry: dict[str, Any]) -> None:
        if "train_runtime" in entry:  # the trainer's closing totals, which summary.json has
            return
        if self._last.get("step") != entry["step"]:
            self._last, self._last_begins = {"step": entry["step"]}, self._size
        self._last |= entry
        with self._path.open("ab") as file:
            file.truncate(self._last_begins)
            self._size = self._last_begins + file.write(f"{to_json(self._last)}\n".encode())
