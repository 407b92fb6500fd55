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
from recipes.planning.suggestions import Suggestion
from recipes.planning.workload import Workload
from recipes.system.memory import free_host_bytes
from recipes.terminal.console import command_line

_STEPS_BY_THE_CLOCK = 100  # between two checkpoints, as a guess
_LENGTH_STEP, _LONGEST = 128, 2**24  # tokens
_HOST_PER_RANK = 1.5 * GIB  # Python, its imports and CUDA's own


@dataclass(frozen=True)
class Forecast:
    """It has only the plan where memory cannot be estimated."""

    config: Config
    plan: Plan
    capacity: float = 0
    steps: int | None = None
    parameters: int = 0
    worst: tuple[int, ...] = ()  # the rows and the tokens of the fullest micro-batch
    suggestions: tuple[Suggestion, ...] = ()
    would_fit: Callable[[Workload], bool] = lambda workload: False  # with other rows

    def longest_row(self, rows_of: Callable[[int], Workload]) -> int:
        """The most tokens that a row could have, if all were so long. The model's positions may allow fewer."""
        lengths = range(_LENGTH_STEP, _LONGEST, _LENGTH_STEP)
        return _LENGTH_STEP * bisect.bisect(lengths, False, key=lambda length: not self.would_fit(rows_of(length)))

    def disk_bytes(self, memory: Memory) -> float:
        """A new checkpoint is written before an old one goes, and the model at the end is smaller than either."""
        settings, steps = self.config.trainer_settings, self.steps or 10**9
        every = settings["save_steps"] if settings["save_steps"] >= 1 else settings["save_steps"] * steps
        by_strategy = {"no": 0, "steps": -(-steps // (every or _STEPS_BY_THE_CLOCK))}
        saves = by_strategy.get(settings["save_strategy"], self.config.train.num_train_epochs)
        kept = min(saves, settings["save_total_limit"] or saves)
        return memory.checkpoint * (kept + (1 if saves > kept else 1 / 3))

    def shortages(self, folder: Path) -> Iterator[str]:
        if (memory := self.plan.memory.value) is None:
            return
        if not (fits := memory.total <= self.capacity):
            needs = f"{memory.total / GIB:.1f} GiB on each device under parallel={self.plan.layout.name}"
            yield f"this run does not fit: it needs about {needs}, and {self.capacity / GIB:.1f} are free."
        if self.config.hardware != "auto":
            return
        host, disk = host_bytes(self.plan, memory), self.disk_bytes(memory)
        if fits and host > (free := free_host_bytes()):
            yield (
                f"this run needs about {host / GIB:.1f} GiB of host memory, for its ranks, what they offload and what "
                f"they save, and {free / GIB:.1f} are free. Ask for more, or train an adapter."
            )
        own = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) if folder.is_dir() else 0
        if disk > (free := own + shutil.disk_usage(next(filter(Path.exists, folder.absolute().parents))).free):
            yield (
                f"this run's checkpoints and model need about {disk / GIB:.1f} GiB in {folder}, and {free / GIB:.1f} "
                "are free. Name another output_dir=, or keep fewer with train.save_total_limit=1."
            )

    def refuse_if_short(self, folder: Path) -> None:
        if shortages := list(self.shortages(folder)):
            fixes = [f"  {one.overrides}  ({one.price})" for one in self.suggestions]
            anyway = f"`{command_line('plan')}` with the same overrides has the breakdown, and force=true tries anyway."
            raise UserError("\n".join([*shortages, *["Each of these would fit:"] * bool(fixes), *fixes, anyway]))


def host_bytes(plan: Plan, memory: Memory) -> float:
    """On this node."""
    each = _HOST_PER_RANK + memory.on_host if plan.placement.kind == "cuda" else memory.total
    gathers = plan.layout.shards_optimizer and not plan.uses_deepspeed  # a checkpoint, on the rank that writes it
    return plan.local_ranks * each + memory.checkpoint * gathers
