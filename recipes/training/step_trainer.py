"""Makes `train.batch_size` rows one step, however they are spread over ranks and micro-batches.

Stock batching repeats rows to fill the last batch and averages the means of unequal batches. Here one loader item
is one optimizer step. TRL computes each micro-batch's mean loss, which is then scaled by its share of the step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainerCallback

from recipes.compat.ddp import average_gradients
from recipes.core.rows import Row
from recipes.core.run import FastPathInUse, Run
from recipes.distributed.watchdog import pulse
from recipes.run_folder.metric_names import LOSS_TERM
from recipes.training.drift import Retention
from recipes.training.dry_run import check_memory
from recipes.training.held_out_trainer import HeldOutTrainer
from recipes.training.logits import RowMetric, loss_terms_of
from recipes.training.nan_guard import NanGuard
from recipes.training.out_of_memory import until_it_fits
from recipes.training.steps import MicroBatch, Step
from recipes.training.throughput import Throughput

_OWN_LOSS = "own_loss"  # a batch that has such a function goes to that, and not to TRL


class StepTrainer(HeldOutTrainer):
    """Goes before one of TRL's trainers among a class's bases."""

    loss_is_scaled_for_ga = True
    may_have_no_gradient = False  # in a step that is sound

    def __init__(self, run: Run, model: torch.nn.Module, **arguments: Any) -> None:
        self._share = 1.0
        self._terms: dict[str, float] = {}
        self.retention: Retention | None = None
        self.throughput, self.nan_guard = Throughput(), NanGuard(run)
        # For plugins: terms of the loss by name, and what to call once the model can run.
        self.loss_terms: dict[str, RowMetric] = {}
        self.when_ready: list[Callable[[], object]] = []
        # Each gives up some speed for memory, and says whether it could.
        self.when_short_of_memory: list[Callable[[], bool]] = []
        self.fast_path: FastPathInUse | None = None
        callbacks = [self.throughput, _WhenReady(self.when_ready, self._begin), *arguments.pop("callbacks", ())]
        # On a CPU the system ends a process that runs out of memory, so a dry run would protect nothing.
        self.has_dry_run = run.plan.placement.kind != "cpu"
        super().__init__(run, model, callbacks=callbacks, **arguments)

    def training_step(self, model: torch.nn.Module, inputs: Step, num_items_in_batch: None = None) -> torch.Tensor:
        inputs = self._completed(inputs, trains=True)
        self.throughput.step_tokens = inputs["tokens"]
        done = until_it_fits(self, inputs, functools.partial(self._train_on, model), trains=True)
        if isinstance(model, DistributedDataParallel):
            average_gradients(model)
        for one, _, metrics in done:
            self._means["train"].add(metrics, one.weights)
        self.nan_guard.note([(one.positions, loss) for one, loss, _ in done])
        return torch.stack([loss for _, loss, _ in done]).sum()

    def check_gradients(self, norm: Any) -> None:
        self.nan_guard.check(self.model, self.state.global_step + 1, norm, may_be_zero=self.may_have_no_gradient)

    def _train_on(self, model: torch.nn.Module, step: Step) -> list[tuple[MicroBatch, torch.Tensor, dict[str, float]]]:
        """DDP's ranks do not talk during this, so one can run out of memory without leaving the others waiting."""
        done, ranks = [], self._run.plan.data_ranks
        self._prepare_step(step["micro_batches"])
        try:
            for index, one in enumerate(step["micro_batches"]):
                # Ranks average their gradients, so each counts for as many times its share as there are ranks.
                self._share = ranks * one.weights["loss"] / max(step["weight"], 1)
                self.accelerator.sync_gradients = is_last = one is step["micro_batches"][-1]
                syncs = is_last and not isinstance(model, DistributedDataParallel)
                with nullcontext() if syncs else self.accelerator.no_sync(model):
                    self._retain(model, index * ranks + self.data_rank, len(step["micro_batches"]) * ranks, scale=ranks)
                    done.append((one, self._forward_and_back(model, one.batch, one.rows), self.take_metrics("train")))
        finally:
            self._share = 1.0
        return done

    def _forward_and_back(self, model: torch.nn.Module, batch: dict[str, Any], rows: list[Row]) -> torch.Tensor:
        """Plugins' terms need logits, which TRL's fused head never builds, so they go through the model first."""
        if not self.loss_terms:
            return super().training_step(model, self._on_device(batch), None)
        terms = self._go_back_through(model, self._labelled(batch, rows), self._sum_of_terms)
        return terms + super().training_step(model, self._on_device(batch), None)

    def _sum_of_terms(self, model: torch.nn.Module, batch: dict[str, Any]) -> torch.Tensor:
        terms = loss_terms_of(model, batch, self.loss_terms, by_row=self.averages_over == "rows")
        self._terms = {LOSS_TERM + name: value.item() for name, value in terms.items()}
        return sum(terms.values()) * self._share

    def _retain(self, model: torch.nn.Module, slot: int, slots: int, *, scale: int) -> None:
        if self.retention:
            batch, loss = self.retention.part(self.state.global_step, slot, slots)
            self._go_back_through(model, batch, lambda *arguments: loss(*arguments) * scale)

    def _go_back_through(self, model: torch.nn.Module, batch: dict[str, Any], loss: Callable[..., Any]) -> torch.Tensor:
        """A loss of our own, ahead of TRL's."""
        is_last, self.accelerator.sync_gradients = self.accelerator.sync_gradients, False  # or DeepSpeed would step
        value = super().training_step(model, self._on_device(batch) | {_OWN_LOSS: loss}, None)
        self.accelerator.sync_gradients = is_last
        return value

    def try_micro_batch(self, batch: dict[str, Any], rows: list[Row]) -> None:
        """Forward and back, with a loss that counts for nothing. Only the shards of a model make ranks talk."""
        self._share, self.accelerator.sync_gradients = 0.0, False
        try:
            with self.lockstep.micro_batches(1, trains=True) if self.lockstep else nullcontext():
                self._retain(self.running_model, 0, self._run.plan.data_ranks, scale=0)
                self._forward_and_back(self.running_model, batch, rows)
        finally:
            self._share = 1.0
            self.take_metrics("train")

    def compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any], **options: Any) -> torch.Tensor:
        if own_loss := inputs.pop(_OWN_LOSS, None):
            return own_loss(model, inputs)
        with self._gathering_nothing():
            return super().compute_loss(model, inputs, **options) * self._share

    def take_metrics(self, mode: str) -> dict[str, float]:
        pulse()
        terms, self._terms = self._terms, {}
        return terms | super().take_metrics(mode)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self._settled("train"), num_tokens=self.throughput.total_tokens)
        super().log(logs, start_time)

    def _begin(self) -> None:
        """Once the plugins are ready."""
        self.state.compute_steps(self.args, self.state.max_steps)  # a checkpoint brings the intervals that it had
        self.find_best_checkpoint()
        if self.has_dry_run:
            check_memory(self, self._run)


class _WhenReady(TrainerCallback):
    def __init__(self, calls: list[Callable[[], object]], last: Callable[[], object]) -> None:
        self._calls, self._last = calls, last

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        for call in self._calls:
            call()
        self._last()
