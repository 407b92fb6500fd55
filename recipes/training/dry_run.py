"""Tries the run's worst micro-batch before the first step, so that a run that cannot fit stops at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from recipes.core.errors import RunError, is_lack_of_memory
from recipes.core.rows import Row
from recipes.core.trainer import RankState
from recipes.distributed.group import from_all_ranks
from recipes.planning.micro_batches import fullest_micro_batch
from recipes.terminal.console import warn
from recipes.training.out_of_memory import MemoryRecovery, RandomState, free_memory, holdings_of
from recipes.training.steps import StepCollator

# Takes a batch and its rows, and goes forward and back through them.
TryMicroBatch = Callable[[dict[str, Any], list[Row]], None]


def dry_run(
    rank: RankState, recovery: MemoryRecovery, collator: StepCollator, rows: list[Row], try_micro_batch: TryMicroBatch
) -> None:
    """Try the fullest micro-batch of the heaviest step's rows, and give up speed for memory until it fits.

    All ranks step down together. Raises `RunError` if even one row does not fit.
    """
    if not rows:
        return
    widths = collator.widths(rows)
    while True:
        chosen = fullest_micro_batch(widths, rank.run.plan.data_ranks, collator.limit)
        fits = _fits(rank, collator, [rows[position] for position in chosen], try_micro_batch)
        if all(from_all_ranks(fits)):
            return
        change = recovery.step_down(collator.limit, [widths[position] for position in chosen])
        if not change:
            raise RunError(recovery.too_long(widths[chosen[0]], holdings_of(rank)))
        warn(f"the worst micro-batch ran out of memory, so {change}. The result is the same.")


def _fits(rank: RankState, collator: StepCollator, rows: list[Row], try_micro_batch: TryMicroBatch) -> bool:
    """Return whether these rows fit as one micro-batch. The gradients and the random state are left as they were.

    Where ranks talk during a micro-batch, one that runs out of memory cannot break off, and its error is raised.
    """
    plan = rank.run.plan
    random_state = RandomState(rank.gpus)
    # On a GPU, a second try has gradients beside it, and keeps as many activations as the first has shown to fit.
    tries = 2 if rank.gpus else 1
    reserved = []
    try:
        for gpu in rank.gpus:
            reserved.append(torch.empty(_coming_optimizer_bytes(rank), dtype=torch.uint8, device=gpu))
        for _ in range(tries):
            try_micro_batch(collator.collate(rows), rows)
    except RuntimeError as error:
        if plan.layout.shards_optimizer or plan.context > 1 or not is_lack_of_memory(error):
            raise
    else:
        return True
    finally:
        reserved.clear()
        random_state.restore()
        rank.model.zero_grad()
    free_memory()
    return False


def _coming_optimizer_bytes(rank: RankState) -> int:
    """Return the size of the state that the optimizer will make in the first step. It is 0 if that exists already."""
    plan = rank.run.plan
    if plan.memory.value is None or plan.layout.uses_deepspeed or getattr(rank.optimizer, "state", None):
        return 0
    return plan.memory.value.optimizer
