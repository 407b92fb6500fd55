"""Where a rank's weights are, and how much memory it holds at each stage."""

from __future__ import annotations

import resource
import sys
from typing import Any

import psutil
import torch
from rich.table import Table
from transformers import Trainer, TrainerCallback

from recipes.core.run import GIB, RankReport
from recipes.distributed.group import from_all_ranks
from recipes.terminal.console import console

# This process is one rank of one run, and its stages are passed in different modules.
_stages: dict[str, dict[str, float]] = {}


def note_stage(stage: str) -> None:
    if stage == "loaded":
        _stages.clear()
    _stages[stage] = {device: round(size / GIB, 3) for device, size in _in_use().items()}


def rank_report(trainer: Trainer) -> RankReport:
    device = trainer.args.device
    # Where the weights are, in the form of a `device_map`, rather than where they were asked to go.
    places = {name.rpartition(".")[0]: _place(parameter.device) for name, parameter in trainer.model.named_parameters()}
    memory = {name: {stage: sizes.get(name, 0.0) for stage, sizes in _stages.items()} for name in _peaks()}
    for name, peak in _peaks().items():
        memory[name]["peak"] = round(peak / GIB, 3)
    return RankReport(
        rank=trainer.args.process_index,
        device=str(device) if device.type == "cuda" else device.type,
        device_map=places if len(set(places.values())) > 1 else {"": next(iter(places.values()))},
        peak_memory_gib=max(stages["peak"] for name, stages in memory.items() if name != "cpu" or len(memory) == 1),
        memory_gib=memory,
    )


class MemoryTable(TrainerCallback):
    """Shows every rank's memory once the first step is done, which is when a run is known to fit."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._is_shown = trainer, False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_shown:
            return
        self._is_shown = True
        note_stage("first_step")
        table = Table("memory in GiB", "loaded", "adapted", "first step", "peak so far", box=None, header_style="dim")
        for report in from_all_ranks(rank_report(self._trainer)):
            for device, stages in report.memory_gib.items():
                table.add_row(f"rank {report.rank}, {device}", *(f"{size:.2f}" for size in stages.values()))
        console.print(table)


def _place(device: torch.device) -> int | str:
    return device.index if device.type == "cuda" else device.type


def _gpus_in_use() -> list[int]:
    """Asking the allocator opens no context on a GPU that belongs to another rank."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [index for index in range(count) if torch.cuda.max_memory_reserved(index)]


def _in_use() -> dict[str, int]:
    gpus = {f"cuda:{index}": torch.cuda.memory_allocated(index) for index in _gpus_in_use()}
    return gpus | {"cpu": psutil.Process().memory_info().rss}


def _peaks() -> dict[str, int]:
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {f"cuda:{index}": torch.cuda.max_memory_allocated(index) for index in _gpus_in_use()} | {"cpu": host}
