"""When a checkpoint is due: by the clock, or because the run was asked to stop. All ranks decide together."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack
from typing import Any

from transformers import TrainerCallback

from recipes.core.errors import Interrupted
from recipes.core.run import Run
from recipes.distributed.group import from_all_ranks
from recipes.distributed.signals import StopRequest
from recipes.run_folder.resume import command_to_continue
from recipes.terminal.console import say

_WORK_PER_SAVE = 60  # so a slow disk takes under 2% of a run, and gets checkpoints less often


class CheckpointTimer(TrainerCallback, ExitStack):
    """Signals are held back from the first step until it is left. Before that there is nothing to lose."""

    def __init__(self, trainer: Any, run: Run) -> None:
        ExitStack.__init__(self)
        self._trainer, self._run, self._request = trainer, run, StopRequest()
        self._saved_step, self._saved_at = -1, math.inf
        self._is_due = self._is_stopping = False

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._saved_at == math.inf:
            self._saved_at = time.monotonic()
            self.enter_context(self._request)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        interval = max(60 * self._run.config.checkpoint_minutes, _WORK_PER_SAVE * self._trainer.seconds_to_save)
        is_late = self._run.config.checkpoint_minutes > 0 and time.monotonic() - self._saved_at > interval
        votes = from_all_ranks((self._request.is_made, is_late and args.save_strategy != "no"))
        self._is_stopping, self._is_due = any(stops for stops, _ in votes), any(map(any, votes))
        if self._trainer.nan_guard.doubts_weights:  # the weights may be past saving, and must not displace good ones
            control.should_save = control.should_evaluate = self._is_due = False
            self._stop_if_asked()
        if self._is_stopping:
            say(f"Stopping after step {state.global_step:,}, once it is saved. A second Ctrl-C ends the run at once.")
        # An epoch's own evaluation comes after its last step, and a run that continued from there would miss it.
        if state.global_step % self._run.steps_per_epoch and not control.should_training_stop:
            self._save_if_due(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer.nan_guard.doubts_weights:
            control.should_save = control.should_evaluate = False
        self._save_if_due(state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_step, self._saved_at = state.global_step, time.monotonic()
        self._stop_if_asked()

    def _save_if_due(self, state: Any, control: Any) -> None:
        if self._is_due and self._saved_step != state.global_step:
            control.should_save = control.should_log = True

    def _stop_if_asked(self) -> None:
        if self._is_stopping:
            step, command = self._trainer.state.global_step, command_to_continue(self._run)
            raise Interrupted(f"interrupted after step {step:,}. To go on: {command}")
