"""Runs the micro-batches of one optimizer step, and weights each loss by its share of the step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from recipes.compat.trainer import Batch, LossFunction
from recipes.core.rows import Row
from recipes.core.trainer import RankState, RowMetric
from recipes.distributed.watchdog import pulse
from recipes.run_folder.metric_names import LOSS_TERM
from recipes.training.batches import batch_for_logits, on_device
from recipes.training.drift import Retention
from recipes.training.logits import mean_loss_terms
from recipes.training.steps import MicroBatch, Step


class BackwardPass(Protocol):
    def __call__(self, model: torch.nn.Module, batch: Batch, *, scale: float, ends_step: bool) -> torch.Tensor:
        """Compute the method's mean loss on a micro-batch, multiply it by `scale`, add its gradients, and return it."""


class MicroBatchResult(NamedTuple):
    micro_batch: MicroBatch
    loss: torch.Tensor  # already weighted by the micro-batch's share of the step
    metrics: dict[str, float]  # means over the micro-batch


@dataclass
class StepRunner:
    """Adds up a step's gradients, so that they equal those of all its rows in one batch on one device."""

    backward_pass: BackwardPass
    # Adds the gradients of another loss than the method's, and returns that loss.
    backward_pass_of: Callable[[LossFunction, torch.nn.Module, Batch], torch.Tensor]
    take_metrics: Callable[[str], dict[str, float]]
    retention: Retention | None = None

    def run(
        self,
        rank: RankState,
        model: torch.nn.Module,
        step: Step,
        loss_terms: Mapping[str, RowMetric],
        averages_over: str | None,
    ) -> list[MicroBatchResult]:
        """Go forward and back through this rank's micro-batches of a step, and return each one's loss and metrics."""
        ranks = rank.run.plan.data_ranks
        micro_batches = step["micro_batches"]
        results = []
        for index, micro_batch in enumerate(micro_batches):
            # Ranks average their gradients, so each loss counts for as many times its share as there are ranks.
            scale = ranks * micro_batch.weights["loss"] / max(step["weight"], 1)
            self._retain(rank, model, index * ranks + rank.data_rank, len(micro_batches) * ranks, scale=ranks)
            terms = _LossTerms(loss_terms, by_row=averages_over == "rows", scale=scale)
            loss = self._forward_and_back(
                rank, model, micro_batch.batch, micro_batch.rows, terms, ends_step=index == len(micro_batches) - 1
            )
            pulse()
            results.append(MicroBatchResult(micro_batch, loss, terms.means | self.take_metrics("train")))
        return results

    def try_micro_batch(
        self,
        rank: RankState,
        batch: Batch,
        rows: list[Row],
        loss_terms: Mapping[str, RowMetric],
        averages_over: str | None,
    ) -> None:
        """Make every pass that a micro-batch of a step makes, with each loss multiplied by zero."""
        terms = _LossTerms(loss_terms, by_row=averages_over == "rows", scale=0.0)
        try:
            with ExitStack() as stack:
                if rank.lockstep:
                    stack.enter_context(rank.lockstep.micro_batches(1, trains=True))
                self._retain(rank, rank.running_model, 0, rank.run.plan.data_ranks, scale=0)
                self._forward_and_back(rank, rank.running_model, batch, rows, terms, ends_step=False)
        finally:
            pulse()
            self.take_metrics("train")

    def _forward_and_back(
        self,
        rank: RankState,
        model: torch.nn.Module,
        batch: Batch,
        rows: list[Row],
        terms: _LossTerms,
        *,
        ends_step: bool,
    ) -> torch.Tensor:
        """Add the gradients of the method's loss and of the plugins' terms, and return the sum of those losses.

        The terms need logits, which TRL's fused head never builds, so they get a pass of their own first.
        """
        if not terms.functions:
            return self.backward_pass(model, on_device(batch, rank.device), scale=terms.scale, ends_step=ends_step)
        with_labels = on_device(batch_for_logits(rank.run, batch, rows), rank.device)
        of_terms = self.backward_pass_of(terms, model, with_labels)
        of_method = self.backward_pass(model, on_device(batch, rank.device), scale=terms.scale, ends_step=ends_step)
        return of_terms + of_method

    def _retain(self, rank: RankState, model: torch.nn.Module, slot: int, slots: int, *, scale: int) -> None:
        """Under `train.retain`, add the gradients of the general chats that fall to one of a step's micro-batches."""
        if self.retention is None:
            return
        batch, loss = self.retention.part(rank.step, slot, slots, scale=scale)
        self.backward_pass_of(loss, model, on_device(batch, rank.device))


class _LossTerms:
    """The plugins' terms of the loss for one micro-batch, as a loss function that remembers each term's mean."""

    def __init__(self, functions: Mapping[str, RowMetric], *, by_row: bool, scale: float) -> None:
        self.functions = functions
        self.scale = scale
        self.means: dict[str, float] = {}
        self._by_row = by_row

    def __call__(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        """Return the sum of the terms' means over a batch with labels, times the micro-batch's scale."""
        means = mean_loss_terms(model, batch, self.functions, by_row=self._by_row)
        self.means = {LOSS_TERM + name: mean.item() for name, mean in means.items()}
        return sum(means.values()) * self.scale
