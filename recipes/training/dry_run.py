"""Tries the run's worst micro-batch before the first step, so that a run that cannot fit stops at once."""

from __future__ import annotations

from typing import Any

import torch

from recipes.core.errors import RunError, is_lack_of_memory
from recipes.core.rows import Row
from recipes.core.run import Run
from recipes.distributed.group import from_all_ranks
from recipes.planning.micro_batches import fullest_micro_batch
from recipes.terminal.console import warn
from recipes.training.out_of_memory import RandomState, free_memory, gpus_of, step_down, too_long


def check_memory(trainer: Any, run: Run) -> None:
    """All ranks step down together. Where they talk during a micro-batch, one that fails stops the run instead."""
    rows = trainer.heaviest([trainer.train_dataset[index] for index in run.plan.heaviest_rows])
    limit, widths = trainer.micro_batch_limit, trainer.step_collator().widths(rows)
    while rows:
        chosen = fullest_micro_batch(widths, run.plan.data_ranks, limit)
        if all(from_all_ranks(_fits(trainer, run, [rows[position] for position in chosen]))):
            return
        if not (change := step_down(trainer, [widths[position] for position in chosen])):
            raise RunError(too_long(trainer, widths[chosen[0]]))
        warn(f"the worst micro-batch ran out of memory, so {change}. The result is the same.")


def _fits(trainer: Any, run: Run, rows: list[Row]) -> bool:
    memory, devices, random_state = run.plan.memory.value, gpus_of(trainer), RandomState(trainer)
    # The optimizer makes its state in the first step, unless a checkpoint or DeepSpeed has seen to that.
    coming = memory.optimizer if memory and not (trainer.optimizer.state or run.plan.uses_deepspeed) else 0
    try:
        stand_in = [torch.empty(coming, dtype=torch.uint8, device=one) for one in devices]
        # The second try has gradients beside it, and keeps as many activations as the first has shown to fit.
        for _ in range(2 if devices else 1):
            trainer.try_micro_batch(trainer.data_collator(rows), rows)
    except RuntimeError as error:
        if run.plan.layout.shards_optimizer or run.plan.context > 1 or not is_lack_of_memory(error):
            raise
    else:
        return True
    finally:
        stand_in = []  # noqa: F841
        random_state.restore()
        trainer.model.zero_grad()
    free_memory()
    return False
