"""Tokens per second, timed over training steps alone."""

from __future__ import annotations

import time
from typing import Any

from transformers import TrainerCallback


class Throughput(TrainerCallback):
    def __init__(self) -> None:
        self.step_tokens = 0  # set by the trainer during each step
        self.total_tokens = 0  # including those before a resume
        self._tokens, self._seconds, self._began = 0, 0.0, 0.0

    @property
    def tokens_per_second(self) -> float | None:
        return self._tokens / self._seconds if self._seconds else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.total_tokens = max((entry.get("num_tokens", 0) for entry in state.log_history), default=0)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._seconds += time.perf_counter() - self._began
        self._tokens += self.step_tokens
        self.total_tokens += self.step_tokens
