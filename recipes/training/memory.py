"""Where a rank's weights are, and how much memory it holds at each stage."""

from __future__ import annotations

import resource
import sys
from typing import Any

import psutil
import torch
from rich.table import Table
from transformers import TrainerCallback

from recipes.core.run import GIB, RankReport
from recipes.distributed.group import from_all_ranks
from recipes.terminal.console import console

# GiB by stage and device. This process is one rank of one run, and its stages are passed in different modules.
_stages: dict[str, dict[str, float]] = {}


def note_stage(stage: str) -> None:
    """Record the memory in use on each device under this stage's name. "loaded" begins a new run's record."""
    if stage == "loaded":
        _stages.clear()
    _stages[stage] = {device: _in_gib(size) for device, size in _bytes_in_use().items()}


def rank_report(model: torch.nn.Module, device: torch.device, rank: int) -> RankReport:
    """Return where this rank's weights are, and its memory on each device at each stage and at its peak."""
    memory = {}
    for name, peak in _peak_bytes().items():
        memory[name] = {stage: sizes.get(name, 0.0) for stage, sizes in _stages.items()}
        memory[name]["peak"] = _in_gib(peak)
    gpu_peaks = [stages["peak"] for name, stages in memory.items() if name != "cpu"]
    return RankReport(
        rank=rank,
        device=str(device) if device.type == "cuda" else device.type,
        device_map=_device_map(model),
        peak_memory_gib=max(gpu_peaks, default=memory["cpu"]["peak"]),
        memory_gib=memory,
    )


class MemoryTable(TrainerCallback):
    """Shows every rank's memory once the first step is done, which is when a run is known to fit."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._is_shown = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """After the first step, print a line for each device of each rank."""
        if self._is_shown:
            return
        self._is_shown = True
        note_stage("first_step")
        table = Table("memory in GiB", "loaded", "adapted", "first step", "peak so far", box=None, header_style="dim")
        for report in from_all_ranks(rank_report(self._model, args.device, args.process_index)):
            for device, stages in report.memory_gib.items():
                table.add_row(f"rank {report.rank}, {device}", *(f"{size:.2f}" for size in stages.values()))
        console.print(table)


def _device_map(model: torch.nn.Module) -> dict[str, int | str]:
    """Return where the weights really are, in the form of a `device_map`. One place for all is given under ""."""
    places: dict[str, int | str] = {}
    for name, parameter in model.named_parameters():
        module = name.rpartition(".")[0]
        places[module] = parameter.device.index if parameter.device.type == "cuda" else parameter.device.type
    distinct = set(places.values())
    if len(distinct) == 1:
        return {"": distinct.pop()}
    return places


def _gpus_in_use() -> list[int]:
    """Return the GPUs on which this process has had memory. Asking the allocator opens no context on the others."""
    if not torch.cuda.is_initialized():
        return []
    return [index for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(index)]


def _bytes_in_use() -> dict[str, int]:
    """Return the bytes that this process holds now on each of its GPUs and on the host."""
    sizes = {f"cuda:{index}": torch.cuda.memory_allocated(index) for index in _gpus_in_use()}
    sizes["cpu"] = psutil.Process().memory_info().rss
    return sizes


def _peak_bytes() -> dict[str, int]:
    """Return the most bytes that this process has held on each of its GPUs and on the host."""
    peaks = {f"cuda:{index}": torch.cuda.max_memory_allocated(index) for index in _gpus_in_use()}
    peaks["cpu"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "darwin":  # macOS counts bytes, and Linux KiB
        peaks["cpu"] *= 1024
    return peaks


def _in_gib(size: int) -> float:
    return round(size / GIB, 3)
