"""Makes `train.batch_size` rows one step, however they are spread over ranks and passes.

Stock batching repeats rows to fill the last batch and averages the means of unequal batches. Here one loader item
is one optimizer step. TRL computes each pass's mean loss, which is then scaled by the pass's share of the step.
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

from recipes.core.errors import UserError
from recipes.core.metric_names import LOSS_TERM
from recipes.core.ranks.watchdog import pulse
from recipes.core.run import FastPathInUse, PassLimit, Run
from recipes.core.steps.order import StepOrder
from recipes.core.steps.transfer import to_device
from recipes.training.ddp import average_gradients
from recipes.training.guard import Guard
from recipes.training.logits import RowMetric, all_predictions, loss_terms_of, rows_with_logits, scored
from recipes.training.metrics import added_by_callbacks
from recipes.training.out_of_memory import until_it_fits
from recipes.training.rehearsal import rehearse
from recipes.training.saving import SavingTrainer
from recipes.training.steps import Pass, Step, StepCollator, StepLoader
from recipes.training.tally import Tally
from recipes.training.throughput import Throughput

_TOKENS_WITH_LOGITS = 2048  # in a pass, where a metric needs a whole vocabulary's for each
_FOR_TERMS = "for_loss_terms"  # marks a batch


class StepTrainer(SavingTrainer):
    """Goes before one of TRL's trainers among a class's bases."""

    accelerator: Any
    loss_is_scaled_for_ga = True

    def __init__(self, run: Run, model: torch.nn.Module, **arguments: Any) -> None:
        self._run = run
        self._tallies = {"train": Tally(), "eval": Tally()}
        self._share = 1.0
        self._predictions: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}
        self._steps_scored = 0
        self.throughput, self.guard = Throughput(), Guard(run)
        # For plugins: held-out metrics and terms of the loss by name, and what to call once the model can run.
        self.row_metrics: dict[str, RowMetric] = {}
        self.loss_terms: dict[str, RowMetric] = {}
        self.when_ready: list[Callable[[], object]] = []
        # Each gives up some speed for memory, and says whether it could.
        self.when_short_of_memory: list[Callable[[], bool]] = []
        self.fast_path: FastPathInUse | None = None
        self.pass_limit = dataclasses.replace(run.plan.pass_limit)  # which a plugin may change until the first step
        self.scoring_limit = PassLimit()  # a further one for held-out rows, once they have run out of memory
        # TRL casts a quantized model's adapter to bf16, in which small updates are lost.
        trainable = [(parameter, parameter.data) for parameter in model.parameters() if parameter.requires_grad]
        super().__init__(
            model=model,
            train_dataset=run.data.train,
            eval_dataset=run.data.held_out,
            processing_class=run.data.tokenizer,
            callbacks=[self.throughput, _WhenReady(self.when_ready, self._begin)],
            **arguments,
        )
        for parameter, data in trainable:
            if parameter.dtype != data.dtype:
                parameter.data = data

    def get_train_dataloader(self) -> StepLoader:
        return self._loader(self.train_dataset, StepOrder.of_training(self._run.config, len(self.train_dataset)))

    def get_resumed_dataloader(self, dataloader: StepLoader, num_batches: int) -> StepLoader:
        return self._loader(
            dataloader.dataset, dataclasses.replace(dataloader.batch_sampler, skipped_steps=num_batches)
        )

    def get_eval_dataloader(self, eval_dataset: Dataset | None = None) -> StepLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        order = StepOrder(len(dataset), max(self._run.config.train.batch_size, self.args.world_size))
        if self.pass_limit.tokens and (self.row_metrics or self.compute_metrics):
            return self._loader(dataset, order, PassLimit(min(self.pass_limit.tokens, _TOKENS_WITH_LOGITS)))
        return self._loader(dataset, order)

    def training_step(self, model: torch.nn.Module, inputs: Step, num_items_in_batch: None = None) -> torch.Tensor:
        self.throughput.step_tokens = inputs["tokens"]
        done = until_it_fits(self, inputs, functools.partial(self._train_passes, model), trains=True)
        if isinstance(model, DistributedDataParallel):
            average_gradients(model)
        for one, _, metrics in done:
            self._tallies["train"].add(metrics, one.weights)
        self.guard.note([(one.rows, loss) for one, loss, _ in done])
        return torch.stack([loss for _, loss, _ in done]).sum()

    def _train_passes(self, model: torch.nn.Module, step: Step) -> list[tuple[Pass, torch.Tensor, dict[str, float]]]:
        """DDP's ranks do not talk during these, so one can run out of memory without leaving the others waiting."""
        done = []
        self._prepare_passes(step["passes"])
        try:
            for one in step["passes"]:
                # Ranks average their gradients, so each counts for as many times its share as there are ranks.
                self._share = self.args.world_size * one.weights["loss"] / max(step["weight"], 1)
                self.accelerator.sync_gradients = is_last = one is step["passes"][-1]
                syncs = is_last and not isinstance(model, DistributedDataParallel)
                with nullcontext() if syncs else self.accelerator.no_sync(model):
                    done.append((one, self._forward_and_back(model, one.batch), self._take_metrics("train")))
        finally:
            self._share = 1.0
        return done

    def _forward_and_back(self, model: torch.nn.Module, batch: dict[str, Any]) -> torch.Tensor:
        """Plugins' terms need logits, which TRL's fused head never builds, so they go through the model first."""
        if not self.loss_terms:
            return super().training_step(model, batch)
        is_last, self.accelerator.sync_gradients = self.accelerator.sync_gradients, False  # or DeepSpeed would step
        terms = super().training_step(model, {**batch, _FOR_TERMS: True})
        self.accelerator.sync_gradients = is_last
        return terms + super().training_step(model, batch)

    def _prepare_passes(self, passes: list[Pass]) -> None:
        """For a recipe that has something to compute first, on this rank alone."""

    def try_pass(self, batch: dict[str, Any]) -> None:
        """Forward and back, with a loss that counts for nothing. Only the shards of a model make ranks talk."""
        self._share, self.accelerator.sync_gradients = 0.0, False
        try:
            with self.lockstep.passes(1, trains=True) if self.lockstep else nullcontext():
                self._forward_and_back(self.model_wrapped if self.is_deepspeed_enabled else self.model, batch)
        finally:
            self._share = 1.0
            self._metrics["train"].clear()

    def prediction_step(self, model: torch.nn.Module, inputs: Step, *_: Any, **__: Any) -> tuple[None, None, None]:
        """Adds to the tally instead of returning losses, whose mean would count short steps for too much."""
        tally = until_it_fits(self, inputs, functools.partial(self._score_passes, model), trains=False)
        self._tallies["eval"].include(tally)
        self._steps_scored += 1
        return None, None, None

    def _score_passes(self, model: torch.nn.Module, step: Step) -> Tally:
        tally = Tally()
        self._prepare_passes(step["passes"])
        for one in step["passes"]:
            loss = super().prediction_step(model, one.batch, prediction_loss_only=True)[0]
            tally.add(self._take_metrics("eval") | {"loss": loss.item()}, one.weights)
            if self.row_metrics or self.compute_metrics:
                self._take_logits(model, one, tally)
        return tally

    def compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any], **options: Any) -> torch.Tensor:
        if inputs.pop(_FOR_TERMS, False):
            terms = loss_terms_of(model, inputs, self.loss_terms)
            for name, value in terms.items():
                self._metrics["train"][LOSS_TERM + name].append(value.item())
            return sum(terms.values()) * self._share
        with self._gathering_nothing():
            return super().compute_loss(model, inputs, **options) * self._share

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """The trainer logs before it calls `on_evaluate`, so what callbacks add there is logged after them."""
        first, prefix = len(self.state.log_history), f"{metric_key_prefix}_"
        metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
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
        metrics = self._tallies["eval"].settle()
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
            self._tr_loss.zero_()  # the trainer subtracts it from itself, which leaves a NaN in it for good
            logs.update(self._tallies["train"].settle(), num_tokens=self.throughput.total_tokens)
        super().log(logs, start_time)

    def _prepare_input(self, data: Any) -> Any:
        if isinstance(data, torch.Tensor) and not data.is_floating_point():  # which DeepSpeed has the trainer cast
            return to_device(data, self.args.device)
        return super()._prepare_input(data)

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        grad_norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        self.guard.check(self.model, self.state.global_step + 1, grad_norm)
        return grad_norm

    def _begin(self) -> None:
        """Once the plugins are ready."""
        self.state.compute_steps(self.args, self.state.max_steps)  # a checkpoint brings the intervals that it had
        self.find_best_checkpoint()
        rehearse(self, self._run)

    def _loader(self, dataset: Dataset, order: StepOrder, limit: PassLimit | None = None) -> StepLoader:
        args = self.args
        return StepLoader(
            dataset,
            order,
            StepCollator(self.data_collator, args.process_index, args.world_size, limit or self.pass_limit),
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            pin_memory=self.args.dataloader_pin_memory and self.args.device.type == "cuda",
        )

    def _take_metrics(self, mode: str) -> dict[str, float]:
        """What TRL noted of a pass, taken away before TRL can average it as if all passes were equal."""
        metrics = {name: values[-1] for name, values in self._metrics[mode].items() if name != "num_tokens"}
        self._metrics[mode].clear()
        pulse()
        return metrics

    def _take_logits(self, model: torch.nn.Module, one: Pass, tally: Tally) -> None:
        rows = rows_with_logits(model, self._prepare_inputs(one.batch), one)
        for (logits, labels), position in zip(rows, one.rows, strict=True):
            for name, metric in self.row_metrics.items():
                values = scored(metric, logits, labels)
                tally.add({name: values.mean().item()}, {"loss": len(values)})
            if self.compute_metrics:
                if self.preprocess_logits_for_metrics:
                    logits = self.preprocess_logits_for_metrics(logits[None], labels[None])[0]
                self._predictions[self._steps_scored, position] = (
                    logits.to("cpu", copy=True),
                    labels.to("cpu", copy=True),
                )

    @contextmanager
    def _gathering_nothing(self) -> Iterator[None]:
        """TRL gathers metrics from all ranks in every pass, which fails when they hold unequal numbers of pairs."""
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
