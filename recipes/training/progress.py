"""One progress bar with loss, speed and time left. Where output goes to a file, a line now and then instead."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn
from transformers import TrainerCallback

from recipes.core.figures import LOSS, MainFigure
from recipes.terminal.console import console, say

_SECONDS_BETWEEN_LINES = 15


class Throughput(TrainerCallback):
    """Counts tokens, and times the training steps alone."""

    def __init__(self) -> None:
        self.step_tokens = 0  # set by the trainer during each step
        self.total_tokens = 0  # including those before a resume
        self._timed_tokens = 0
        self._seconds = 0.0
        self._step_began = 0.0

    @property
    def tokens_per_second(self) -> float | None:
        """The speed of the steps that this process has taken, or None before the first."""
        if not self._seconds:
            return None
        return self._timed_tokens / self._seconds

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Go on counting from the number of tokens that a continued run has logged."""
        self.total_tokens = max((entry.get("num_tokens", 0) for entry in state.log_history), default=0)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._step_began = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._seconds += time.perf_counter() - self._step_began
        self._timed_tokens += self.step_tokens
        self.total_tokens += self.step_tokens


class ProgressBar(TrainerCallback):
    """Shows what a rank is doing, for as long as it is used as a context manager."""

    def __init__(self, steps: int, main_figure: MainFigure) -> None:
        self.throughput = Throughput()  # replaced by the trainer's, once there is a trainer
        self._main_figure = main_figure
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[figures]}"),
            console=console,
            disable=not console.is_terminal,
            transient=True,
            redirect_stderr=False,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("loading the model", total=steps, start=False, figures="")
        self._training_figures = ""
        self._held_out: float | None = None
        # When this process began its first step, and how many were done before that.
        self._began: float | None = None
        self._steps_before = 0
        self._last_line_at: float | None = None

    def __enter__(self) -> ProgressBar:
        if console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if console.is_terminal:
            self._bar.stop()

    def show(self, activity: str) -> None:
        """Put these words before the bar."""
        self._bar.update(self._task, description=activity)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._began is None:
            self._began = time.monotonic()
            self._steps_before = state.global_step
        self._bar.start_task(self._task)
        self.show("training")

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.show("scoring held-out rows")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update(self._task, total=state.max_steps, completed=state.global_step, figures=self._figures(state))

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        """Show the logged figures on the bar. Print them after the last step, and now and then if there is no bar."""
        self._held_out = logs.get(f"eval_{self._main_figure.name}", self._held_out)
        if "loss" not in logs:
            return
        try:
            self._training_figures = self._main_figure.step_format.format_map(logs)
        except KeyError:  # these steps gave no value for the main figure
            self._training_figures = LOSS.step_format.format_map(logs)
        figures = self._figures(state)
        self._bar.update(self._task, figures=figures)

        now = time.monotonic()
        is_due = self._last_line_at is None or now - self._last_line_at > _SECONDS_BETWEEN_LINES
        if state.global_step == state.max_steps or (is_due and not console.is_terminal):
            self._last_line_at = now
            say(figures)

    def _figures(self, state: Any) -> str:
        """Return a line such as "step 3/10  loss 1.2345  held-out 1.3456  900 tokens/s  0:00:42 left"."""
        steps_left = state.max_steps - state.global_step
        parts = [f"step {state.global_step}/{state.max_steps}"]
        if self._training_figures:
            parts.append(self._training_figures)
        if self._held_out is not None and steps_left:
            parts.append(f"held-out {self._held_out:.4f}")
        parts.append(f"{self.throughput.tokens_per_second or 0:,.0f} tokens/s")
        if steps_left and self._began is not None:
            seconds_per_step = (time.monotonic() - self._began) / max(state.global_step - self._steps_before, 1)
            parts.append(f"{timedelta(seconds=round(seconds_per_step * steps_left))} left")
        return "  ".join(parts)
