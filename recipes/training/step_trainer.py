"""Makes `train.batch_size` rows one step, however they are spread over ranks and micro-batches.

Stock batching repeats rows to fill the last batch and averages the means of unequal batches. Here one loader item
is one optimizer step. TRL computes each micro-batch's mean loss, which is then scaled by its share of the step.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from datasets import Dataset
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainerCallback

from recipes.compat.datasets import unchangeable
from recipes.compat.ddp import average_gradients
from recipes.config.trl_settings import explaining_refusals
from recipes.core.errors import UserError
from recipes.core.rows import Row
from recipes.core.run import FastPathInUse, MicroBatchLimit, Run
from recipes.distributed.watchdog import pulse
from recipes.planning.step_order import StepOrder
from recipes.run_folder.metric_names import LOSS_TERM
from recipes.training.dry_run import check_memory
from recipes.training.logits import RowMetric, all_predictions, labelled_batch, loss_terms_of, rows_with_logits, scored
from recipes.training.metrics import added_by_callbacks
from recipes.training.nan_guard import NanGuard
from recipes.training.out_of_memory import until_it_fits
from recipes.training.saving import SavingTrainer
from recipes.training.steps import MicroBatch, Step, StepCollator, StepLoader
from recipes.training.throughput import Throughput
from recipes.training.transfer import to_device
from recipes.training.weighted_means import WeightedMeans

_TOKENS_WITH_LOGITS = 2048  # in a micro-batch, where a metric needs a whole vocabulary's for each
_FOR_TERMS = "for_loss_terms"  # marks a batch


class StepTrainer(SavingTrainer):
    """Goes before one of TRL's trainers among a class's bases."""

    accelerator: Any
    loss_is_scaled_for_ga = True

    def __init__(self, run: Run, model: torch.nn.Module, **arguments: Any) -> None:
        self._run = run
        self._means = {"train": WeightedMeans(), "eval": WeightedMeans()}
        self._share = 1.0
        self._terms: dict[str, float] = {}
        self._predictions: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}
        self._steps_scored = 0
        self.throughput, self.nan_guard = Throughput(), NanGuard(run)
        # For plugins: held-out metrics and terms of the loss by name, and what to call once the model can run.
        self.row_metrics: dict[str, RowMetric] = {}
        self.loss_terms: dict[str, RowMetric] = {}
        self.when_ready: list[Callable[[], object]] = []
        # Each gives up some speed for memory, and says whether it could.
        self.when_short_of_memory: list[Callable[[], bool]] = []
        self.fast_path: FastPathInUse | None = None
        self.micro_batch_limit = dataclasses.replace(run.plan.micro_batch_limit)  # a plugin may change it until step 1
        self.scoring_limit = MicroBatchLimit()  # a further one for held-out rows, once they have run out of memory
        callbacks = [self.throughput, _WhenReady(self.when_ready, self._begin), *arguments.pop("callbacks", ())]
        with explaining_refusals():
            super().__init__(
                model,
                run.data.train,
                run.data.held_out,
                processing_class=run.data.tokenizer,
                callbacks=callbacks,
                **arguments,
            )

    @property
    def pass_limit(self) -> MicroBatchLimit:
        """The released name."""
        return self.micro_batch_limit

    @pass_limit.setter
    def pass_limit(self, limit: MicroBatchLimit) -> None:
        self.micro_batch_limit = limit

    def get_train_dataloader(self) -> StepLoader:
        return self._loader(self.train_dataset, StepOrder.of_training(self._run.config, len(self.train_dataset)))

    def get_resumed_dataloader(self, dataloader: StepLoader, num_batches: int) -> StepLoader:
        return self._loader(
            dataloader.dataset, dataclasses.replace(dataloader.batch_sampler, skipped_steps=num_batches)
        )

    def get_eval_dataloader(self, eval_dataset: Dataset | None = None) -> StepLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        order = StepOrder(len(dataset), max(self._run.config.train.batch_size, self._run.plan.data_ranks))
        if (tokens := self.micro_batch_limit.tokens) and (self.row_metrics or self.compute_metrics):
            return self._loader(dataset, order, MicroBatchLimit(min(tokens, _TOKENS_WITH_LOGITS)))
        return self._loader(dataset, order)

    def step_collator(self, limit: MicroBatchLimit | None = None) -> StepCollator:
        recipe, plan, limit = self._run.recipe, self._run.plan, limit or self.micro_batch_limit
        rank = self.args.process_index // plan.context  # those that share each row get the same micro-batches
        return StepCollator(self.data_collator, recipe.rows, recipe.averages_over, rank, plan.data_ranks, limit)

    def training_step(self, model: torch.nn.Module, inputs: Step, num_items_in_batch: None = None) -> torch.Tensor:
        self.throughput.step_tokens = inputs["tokens"]
        done = until_it_fits(self, inputs, functools.partial(self._train_on, model), trains=True)
        if isinstance(model, DistributedDataParallel):
            average_gradients(model)
        for one, _, metrics in done:
            self._means["train"].add(metrics, one.weights)
        self.nan_guard.note([(one.positions, loss) for one, loss, _ in done])
        return torch.stack([loss for _, loss, _ in done]).sum()

    def check_gradients(self, norm: Any) -> None:
        self.nan_guard.check(self.model, self.state.global_step + 1, norm)

    def _train_on(self, model: torch.nn.Module, step: Step) -> list[tuple[MicroBatch, torch.Tensor, dict[str, float]]]:
        """DDP's ranks do not talk during this, so one can run out of memory without leaving the others waiting."""
        done = []
        self._prepare_step(step["micro_batches"])
        try:
            for one in step["micro_batches"]:
                # Ranks average their gradients, so each counts for as many times its share as there are ranks.
                self._share = self._run.plan.data_ranks * one.weights["loss"] / max(step["weight"], 1)
                self.accelerator.sync_gradients = is_last = one is step["micro_batches"][-1]
                syncs = is_last and not isinstance(model, DistributedDataParallel)
                with nullcontext() if syncs else self.accelerator.no_sync(model):
                    done.append((one, self._forward_and_back(model, one.batch, one.rows), self.take_metrics("train")))
        finally:
            self._share = 1.0
        return done

    def _forward_and_back(self, model: torch.nn.Module, batch: dict[str, Any], rows: list[Row]) -> torch.Tensor:
        """Plugins' terms need logits, which TRL's fused head never builds, so they go through the model first."""
        if not self.loss_terms:
            return super().training_step(model, self._on_device(batch))
        is_last, self.accelerator.sync_gradients = self.accelerator.sync_gradients, False  # or DeepSpeed would step
        labelled = self._on_device(labelled_batch(batch, rows, self._run.recipe.rows))
        terms = super().training_step(model, labelled | {_FOR_TERMS: True})
        self.accelerator.sync_gradients = is_last
        return terms + super().training_step(model, self._on_device(batch))

    def _prepare_step(self, micro_batches: list[MicroBatch]) -> None:
        """For a recipe that has something to compute first, on this rank alone."""

    def try_micro_batch(self, batch: dict[str, Any], rows: list[Row]) -> None:
        """Forward and back, with a loss that counts for nothing. Only the shards of a model make ranks talk."""
        self._share, self.accelerator.sync_gradients = 0.0, False
        try:
            with self.lockstep.micro_batches(1, trains=True) if self.lockstep else nullcontext():
                self._forward_and_back(self.model_wrapped if self.is_deepspeed_enabled else self.model, batch, rows)
        finally:
            self._share = 1.0
            self.take_metrics("train")

    def prediction_step(self, model: torch.nn.Module, inputs: Step, *_: Any, **__: Any) -> tuple[None, None, None]:
        """Adds to our means instead of returning losses, whose mean would count short steps for too much."""
        self._means["eval"].include(until_it_fits(self, inputs, functools.partial(self._score_on, model), trains=False))
        self._steps_scored += 1
        return None, None, None

    def _score_on(self, model: torch.nn.Module, step: Step) -> WeightedMeans:
        means = WeightedMeans()
        self._prepare_step(step["micro_batches"])
        for one in step["micro_batches"]:
            with self._gathering_nothing():
                loss = super().prediction_step(model, self._on_device(one.batch), prediction_loss_only=True)[0]
            means.add(self.take_metrics("eval") | {"loss": loss.item()}, one.weights)
            if self.row_metrics or self.compute_metrics:
                self._take_logits(model, one, means)
        return means

    def compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any], **options: Any) -> torch.Tensor:
        if inputs.pop(_FOR_TERMS, False):
            terms = loss_terms_of(model, inputs, self.loss_terms, by_row=self._run.recipe.averages_over == "rows")
            self._terms = {LOSS_TERM + name: value.item() for name, value in terms.items()}
            return sum(terms.values()) * self._share
        with self._gathering_nothing():
            return super().compute_loss(model, inputs, **options) * self._share

    def take_metrics(self, mode: str) -> dict[str, float]:
        pulse()
        terms, self._terms = self._terms, {}
        return terms | super().take_metrics(mode)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """The trainer logs before it calls `on_evaluate`, so what callbacks add there is logged after them."""
        first, prefix = len(self.state.log_history), f"{metric_key_prefix}_"
        rows = unchangeable(eval_dataset) if isinstance(eval_dataset, Dataset) else eval_dataset
        metrics = super().evaluate(rows, ignore_keys, metric_key_prefix)
        if added := added_by_callbacks(metrics, self.state.log_history[first:], prefix):
            metrics |= added
            self.log(added)
        best = self.args.metric_for_best_model
        if best and metric_key_prefix == "eval" and prefix + best.removeprefix(prefix) not in metrics:
            names = ", ".join(name.removeprefix(prefix) for name in metrics if name.startswith(prefix))
            raise UserError(f"train.metric_for_best_model={best} is not a metric. Use one of {names}.")
        return metrics

    def evaluation_loop(self, *arguments: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        output = super().evaluation_loop(*arguments, metric_key_prefix=metric_key_prefix, **options)
        metrics = self._means["eval"].settle()
        if self.compute_metrics:
            metrics |= {
                name: float(value) for name, value in self.compute_metrics(all_predictions(self._predictions)).items()
            }
            self._predictions.clear()
        prefix = f"{metric_key_prefix}_"
        output.metrics.update({prefix + name.removeprefix(prefix): value for name, value in metrics.items()})
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self._means["train"].settle(), num_tokens=self.throughput.total_tokens)
        super().log(logs, start_time)

    def _on_device(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Ahead of the trainer, whose own copy would wait for the GPU."""
        return {name: to_device(one, self.args.device) if torch.is_tensor(one) else one for name, one in batch.items()}

    def _begin(self) -> None:
        """Once the plugins are ready."""
        self.state.compute_steps(self.args, self.state.max_steps)  # a checkpoint brings the intervals that it had
        self.find_best_checkpoint()
        check_memory(self, self._run)

    def _loader(self, dataset: Dataset, order: StepOrder, limit: MicroBatchLimit | None = None) -> StepLoader:
        return StepLoader(
            dataset,
            order,
            self.step_collator(limit),
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            pin_memory=self.args.dataloader_pin_memory and self.args.device.type == "cuda",
        )

    def _take_logits(self, model: torch.nn.Module, one: MicroBatch, means: WeightedMeans) -> None:
        batch = self._on_device(labelled_batch(one.batch, one.rows, self._run.recipe.rows))
        rows = rows_with_logits(model, batch, len(one.positions))
        for (logits, labels), position in zip(rows, one.positions, strict=True):
            for name, metric in self.row_metrics.items():
                values = scored(metric, logits, labels)
                means.add({name: values.mean().item()}, {"loss": len(values)})
            if self.compute_metrics:
                if self.preprocess_logits_for_metrics:
                    logits = self.preprocess_logits_for_metrics(logits[None], labels[None])[0]
                kept = logits.to("cpu", copy=True), labels.to("cpu", copy=True)
                self._predictions[self._steps_scored, position] = kept

    @contextmanager
    def _gathering_nothing(self) -> Iterator[None]:
        """TRL gathers metrics from all ranks in every micro-batch, which fails when they hold unequally many rows."""
        accelerator = self.accelerator
        self.accelerator = _ThisRankOnly(accelerator)
        try:
            yield
        finally:
            self.accelerator = accelerator


class _WhenReady(TrainerCallback):
    def __init__(self, calls: list[Callable[[], object]], last: Callable[[], object]) -> None:
        self._calls, self._last = calls, last

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        for call in self._calls:
            call()
        self._last()


class _ThisRankOnly:
    """The accelerator, except that gathering returns this rank's own values."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        return values

    gather_for_metrics = gather
