"""A step's log-probabilities before its gradients, by the model in training or by its reference."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from recipes.compat.adapters import ReferenceSwitch
from recipes.core.rows import Row
from recipes.core.run import NO_LOSS
from recipes.data.row_kinds import COMPLETIONS
from recipes.distributed.group import from_all_ranks
from recipes.distributed.watchdog import pulse
from recipes.planning.micro_batches import split_step
from recipes.system.transfer import to_device
from recipes.training.logits import labelled_batch


class Scorer:
    """The rows are dealt among the ranks, and every rank gets all the results. All call it together."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def of_model(self, rows: Sequence[Row]) -> list[list[float]]:
        self._trainer.model.eval()
        return self._log_probs(self._trainer.running_model, rows)

    def of_reference(self, rows: Sequence[Row]) -> list[list[float]]:
        copy = self._trainer.ref_model
        with nullcontext() if copy else self._switch.turned():
            return self._log_probs(copy or self._trainer.running_model, rows)

    @functools.cached_property
    def _switch(self) -> ReferenceSwitch:
        return ReferenceSwitch(self._trainer.model)

    def _log_probs(self, model: torch.nn.Module, rows: Sequence[Row]) -> list[list[float]]:
        """For each row, of its tokens with loss."""
        trainer, widths, mine = self._trainer, [len(row["input_ids"]) for row in rows], {}
        for positions in split_step(widths, trainer.run.plan.data_ranks, trainer.micro_batch_limit)[trainer.data_rank]:
            pulse()
            batch = labelled_batch({}, [rows[position] for position in positions or [0]], COMPLETIONS)
            with torch.no_grad(), trainer.accelerator.autocast():
                on_device = {name: to_device(one, trainer.args.device) for name, one in batch.items()}
                log_probs = model(**on_device, use_cache=False, fused_lm_head=True).log_probs.float().cpu()
            for position, of_row, labels in zip(positions, log_probs, batch["labels"][:, 1:], strict=False):
                mine[position] = of_row[labels != NO_LOSS].tolist()
        every = {position: values for rank in from_all_ranks(mine) for position, values in rank.items()}
        return [every[position] for position in range(len(rows))]
