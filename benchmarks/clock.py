"""Times a trainer's steps, ours or a peer's, and writes what it saw to the file that CLOCK_FILE names."""

import json
import os
import resource
import time
from pathlib import Path

import torch
from transformers import TrainerCallback


def cap_memory() -> None:
    cap = float(os.environ.get("CLOCK_CAP_GIB", 0))
    if cap and torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(cap * 2**30 / torch.cuda.get_device_properties(0).total_memory)


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self._seen = {"epoch_seconds": []}

    def on_epoch_begin(self, *_, **__) -> None:
        if torch.cuda.is_available() and not self._seen["epoch_seconds"]:
            torch.cuda.reset_peak_memory_stats()
        self._began = _now()

    def on_step_end(self, *_, **__) -> None:
        if "first_step_at" not in self._seen:
            self._seen["first_step_at"] = _now()

    def on_epoch_end(self, *_, **__) -> None:
        self._seen["epoch_seconds"].append(_now() - self._began)

    def on_train_end(self, *_, **__) -> None:
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        self._seen["peak_gib"] = (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else host) / 2**30
        Path(os.environ["CLOCK_FILE"]).write_text(json.dumps(self._seen))


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.time()
