"""When a checkpoint is due: by the clock, or because the run was asked to stop. All ranks decide together."""

from __future__ import annotations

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
from recipes.training.checkpoints import Checkpointer
from recipes.training.nan_guard import NanGuard

_WORK_PER_SAVE = 60  # so a slow disk takes under 2% of a run, and gets checkpoints less often


class CheckpointTimer(TrainerCallback, ExitStack):
    """Asks the trainer for a checkpoint when one is due, and ends a run that was asked to stop once it is saved.

    Use it as a context manager around training. It holds signals back from the first step until the block ends.
    Before the first step there is nothing to lose.
    """

    def __init__(self, run: Run, checkpointer: Checkpointer, nan_guard: NanGuard) -> None:
        ExitStack.__init__(self)
        self._run = run
        self._checkpointer = checkpointer
        self._nan_guard = nan_guard
        self._request = StopRequest()
        self._has_begun = False
        self._saved_step = -1
        self._saved_at = 0.0
        self._is_due = False
        self._is_stopping = False

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """At the first step, start the clock and begin to hold signals back."""
        if not self._has_begun:
            self._has_begun = True
            self._saved_at = time.monotonic()
            self.enter_context(self._request)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Ask for a checkpoint if any rank was asked to stop or finds the last checkpoint too old."""
        is_late = args.save_strategy != "no" and self._is_late()
        votes = from_all_ranks((self._request.is_requested, is_late))
        self._is_stopping = any(was_asked for was_asked, _ in votes)
        self._is_due = self._is_stopping or any(finds_it_late for _, finds_it_late in votes)

        if self._nan_guard.weights_may_be_bad:  # they must not displace good ones
            control.should_save = False
            control.should_evaluate = False
            self._is_due = False
            self._stop_if_asked(state.global_step)
        if self._is_stopping:
            say(f"Stopping after step {state.global_step:,}, once it is saved. A second Ctrl-C ends the run at once.")

        # An epoch's own evaluation comes after its last step, and a run that continued from there would miss it.
        ends_epoch = state.global_step % self._run.steps_per_epoch == 0 or control.should_training_stop
        if not ends_epoch:
            self._save_if_due(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Ask for the checkpoint that fell due at the epoch's last step, and for none of weights that may be bad."""
        if self._nan_guard.weights_may_be_bad:
            control.should_save = False
            control.should_evaluate = False
        self._save_if_due(state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Restart the clock, and end the run if it was asked to stop."""
        self._saved_step = state.global_step
        self._saved_at = time.monotonic()
        self._stop_if_asked(state.global_step)

    def _is_late(self) -> bool:
        """Return whether `checkpoint_minutes` have passed since the last checkpoint, or more on a slow disk."""
        minutes = self._run.config.checkpoint_minutes
        interval = max(60 * minutes, _WORK_PER_SAVE * self._checkpointer.seconds_to_save)
        return minutes > 0 and time.monotonic() - self._saved_at > interval

    def _save_if_due(self, state: Any, control: Any) -> None:
        """Have the trainer log and save, if a checkpoint is due and this step has none."""
        if self._is_due and self._saved_step != state.global_step:
            control.should_save = True
            control.should_log = True

    def _stop_if_asked(self, step: int) -> None:
        """Raise `Interrupted`, with the command that continues the run, if any rank was asked to stop."""
        if self._is_stopping:
            raise Interrupted(f"interrupted after step {step:,}. To go on: {command_to_continue(self._run)}")
