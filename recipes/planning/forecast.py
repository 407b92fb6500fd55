"""Whether a planned run fits: on its devices, in the host's memory and on the disk."""

from __future__ import annotations

import bisect
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.run import GIB, Memory, Plan
from recipes.planning.micro_batches import MicroBatchShape
from recipes.planning.suggestions import Suggestion
from recipes.planning.workload import Workload
from recipes.system.memory import free_host_bytes
from recipes.terminal.console import command_line

_GUESSED_STEPS_BETWEEN_SAVES = 100  # where checkpoints are written by the clock
_STEPS_IF_UNKNOWN = 10**9
_MODEL_SHARE_OF_A_CHECKPOINT = 1 / 3
# `longest_row` searches the multiples of the step that lie below the limit. Both are in tokens.
_ROW_LENGTH_STEP = 128
_ROW_LENGTH_LIMIT = 2**24
_HOST_BYTES_PER_GPU_RANK = 1.5 * GIB  # Python, its imports and CUDA's own


@dataclass(frozen=True)
class Forecast:
    """A finished plan with what is known of its needs. If memory cannot be estimated, it has only config and plan."""

    config: Config
    plan: Plan
    capacity: float = 0  # the free bytes of the fullest device
    steps: int | None = None
    parameters: int = 0
    largest_micro_batch: MicroBatchShape | None = None
    suggestions: tuple[Suggestion, ...] = ()
    would_fit: Callable[[Workload], bool] = lambda workload: False  # tells whether the run would fit with other rows

    def longest_row(self, rows_of: Callable[[int], Workload]) -> int:
        """Return the most tokens that a row could have, if all were so long. The model's positions may allow fewer.

        `rows_of` takes a length, and returns the workload with rows of that length.
        """
        lengths = range(_ROW_LENGTH_STEP, _ROW_LENGTH_LIMIT, _ROW_LENGTH_STEP)
        lengths_that_fit = bisect.bisect(lengths, False, key=lambda length: not self.would_fit(rows_of(length)))
        return _ROW_LENGTH_STEP * lengths_that_fit

    def disk_bytes(self, memory: Memory) -> float:
        """Return the most bytes that the run's checkpoints and its final model take on disk at one time."""
        saves = self._checkpoints_written()
        kept = min(saves, self.config.trainer_settings["save_total_limit"] or saves)
        if saves > kept:
            # A new checkpoint is written before an old one is deleted. The final model is smaller than either.
            return memory.checkpoint * (kept + 1)
        return memory.checkpoint * (kept + _MODEL_SHARE_OF_A_CHECKPOINT)

    def shortages(self, folder: Path) -> Iterator[str]:
        """Yield a message for each thing that the run lacks: device memory, host memory, or disk space in `folder`."""
        memory = self.plan.memory.value
        if memory is None:
            return

        fits_device = memory.total <= self.capacity
        if not fits_device:
            needs = f"{memory.total / GIB:.1f} GiB on each device under parallel={self.plan.layout.name}"
            yield f"this run does not fit: it needs about {needs}, and {self.capacity / GIB:.1f} are free."
        if self.config.hardware != "auto":  # nothing is known of a described machine's host or disk
            return

        if fits_device:
            host = host_bytes(self.plan, memory)
            free_host = free_host_bytes()
            if host > free_host:
                yield (
                    f"this run needs about {host / GIB:.1f} GiB of host memory, for its ranks, what they offload and "
                    f"what they save, and {free_host / GIB:.1f} are free. Ask for more, or train an adapter."
                )

        disk = self.disk_bytes(memory)
        free_disk = _disk_bytes_available(folder)
        if disk > free_disk:
            yield (
                f"this run's checkpoints and model need about {disk / GIB:.1f} GiB in {folder}, and "
                f"{free_disk / GIB:.1f} are free. Name another output_dir=, or keep fewer with "
                "train.save_total_limit=1."
            )

    def refuse_if_short(self, folder: Path) -> None:
        """Raise a UserError that lists the run's shortages and the changes that would fit, if it has any shortage."""
        lines = list(self.shortages(folder))
        if not lines:
            return

        if self.suggestions:
            lines.append("Each of these would fit:")
            lines.extend(f"  {suggestion.overrides}  ({suggestion.drawbacks})" for suggestion in self.suggestions)
        lines.append(
            f"`{command_line('plan')}` with the same overrides has the breakdown, and force=true tries anyway."
        )
        raise UserError("\n".join(lines))

    def _checkpoints_written(self) -> float:
        """Return about how many checkpoints the run writes, counting those that it deletes again."""
        settings = self.config.trainer_settings
        if settings["save_strategy"] == "no":
            return 0
        if settings["save_strategy"] != "steps":
            return self.config.train.num_train_epochs

        steps = self.steps or _STEPS_IF_UNKNOWN
        interval = settings["save_steps"]
        if interval == 0:
            interval = _GUESSED_STEPS_BETWEEN_SAVES
        elif interval < 1:  # a share of the run
            interval *= steps
        return -(-steps // interval)  # rounded up


def host_bytes(plan: Plan, memory: Memory) -> float:
    """Return the host memory that the run's ranks on this node need together."""
    per_rank: float = memory.total
    if plan.placement.kind == "cuda":
        per_rank = _HOST_BYTES_PER_GPU_RANK + memory.on_host

    total = plan.local_ranks * per_rank
    if plan.layout.shards_optimizer and not plan.layout.uses_deepspeed:
        total += memory.checkpoint  # the rank that writes a checkpoint first gathers all of it
    return total


def _disk_bytes_available(folder: Path) -> int:
    """Return the free bytes on the disk of a run's folder, plus what the folder holds. It need not exist yet."""
    already_held = 0
    if folder.is_dir():
        already_held = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    existing_parent = next(parent for parent in folder.absolute().parents if parent.exists())
    return already_held + shutil.disk_usage(existing_parent).free
