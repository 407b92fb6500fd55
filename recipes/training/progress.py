"""One progress bar with loss, speed and time left. Where output goes to a file, a line now and then instead."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn
from transformers import TrainerCallback

from recipes.terminal.console import console, say
from recipes.training.throughput import Throughput

_SECONDS_BETWEEN_LINES = 15
_OF_SAMPLES = "  reward {reward:.3f}  no signal {frac_reward_zero_std:.0%}  cut {completions/clipped_ratio:.0%}"


class ProgressBar(TrainerCallback):
    def __init__(self, steps: int) -> None:
        self.throughput = Throughput()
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
        self._training = ""
        self._held_out: float | None = None
        self._first_step: tuple[int, float] | None = None
        self._last_line: float | None = None

    def __enter__(self) -> ProgressBar:
        if console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if console.is_terminal:
            self._bar.stop()

    def show(self, activity: str) -> None:
        self._bar.update(self._task, description=activity)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._first_step = self._first_step or (state.global_step, time.monotonic())
        self._bar.start_task(self._task)
        self.show("training")

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.show("scoring held-out rows")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update(self._task, total=state.max_steps, completed=state.global_step, figures=self._figures(state))

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        self._held_out = logs.get(
            "eval_reward" if "eval_completions/mean_length" in logs else "eval_loss", self._held_out
        )
        if "loss" not in logs:
            return
        self._training = (
            _OF_SAMPLES.format_map(logs)
            if {"reward", "frac_reward_zero_std"} <= logs.keys()
            else f"  loss {logs['loss']:.4f}"
        )
        figures, now = self._figures(state), time.monotonic()
        self._bar.update(self._task, figures=figures)
        is_due = self._last_line is None or now - self._last_line > _SECONDS_BETWEEN_LINES
        if state.global_step == state.max_steps or (is_due and not console.is_terminal):
            self._last_line = now
            say(figures)

    def _figures(self, state: Any) -> str:
        first, began = self._first_step or (0, 0.0)
        done = state.global_step
        left = (time.monotonic() - began) / max(done - first, 1) * (state.max_steps - done)
        loss = self._training
        loss += "" if self._held_out is None or done == state.max_steps else f"  held-out {self._held_out:.4f}"
        speed = f"{self.throughput.tokens_per_second or 0:,.0f} tokens/s"
        return f"step {done}/{state.max_steps}{loss}  {speed}" + (
            f"  {timedelta(seconds=round(left))} left" if left else ""
        )
