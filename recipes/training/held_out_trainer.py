"""Scores the held-out rows, each once and by its own weight, however they are spread over ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from datasets import Dataset

from recipes.compat.datasets import unchangeable
from recipes.core.errors import UserError
from recipes.core.run import MicroBatchLimit, Run
from recipes.distributed.group import from_all_ranks
from recipes.planning.curve import scoring_order
from recipes.training.batching_trainer import BatchingTrainer
from recipes.training.exact_match import EXACT_MATCH, exact_matches, noting_likeliest_tokens
from recipes.training.logits import RowMetric, all_predictions, rows_with_logits, scored
from recipes.training.metrics import added_by_callbacks
from recipes.training.out_of_memory import until_it_fits
from recipes.training.steps import MicroBatch, Step, StepLoader
from recipes.training.weighted_means import WeightedMeans, merged

_TOKENS_WITH_LOGITS = 2048  # in a micro-batch, where a metric needs a whole vocabulary's for each


class HeldOutTrainer(BatchingTrainer):
    def __init__(self, run: Run, model: torch.nn.Module, **arguments: Any) -> None:
        self._predictions: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}
        self._steps_scored = 0
        self._groups: list[WeightedMeans] = []  # this rank's part of each step that is being scored
        self._takes_logits = True
        self.on_held_out: Callable[[list[WeightedMeans]], object] = lambda groups: None
        self.row_metrics: dict[str, RowMetric] = {}  # for plugins
        self.scoring_limit = MicroBatchLimit()  # a further one, once held-out rows have run out of memory
        super().__init__(run, model, **arguments)

    def get_eval_dataloader(self, eval_dataset: Dataset | None = None) -> StepLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        order = scoring_order(len(dataset), self._run.config.train.batch_size)
        if (tokens := self.micro_batch_limit.tokens) and self._needs_logits:
            return self._loader(dataset, order, MicroBatchLimit(min(tokens, _TOKENS_WITH_LOGITS)))
        return self._loader(dataset, order)

    def prediction_step(self, model: torch.nn.Module, inputs: Step, *_: Any, **__: Any) -> tuple[None, None, None]:
        """Adds to our means instead of returning losses, whose mean would count short steps for too much."""
        inputs = self._completed(inputs, trains=False)
        means = until_it_fits(self, inputs, functools.partial(self._score_on, model), trains=False)
        self._means["eval"].include(means)
        self._groups.append(means)
        self._steps_scored += 1
        return None, None, None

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

    def score_held_out(self) -> dict[str, float]:
        """The trainer's own figures alone. What plugins add to an evaluation may cost any time."""
        self._takes_logits = False
        try:
            return self.evaluation_loop(self.get_eval_dataloader(), "Curve", prediction_loss_only=True).metrics
        finally:
            self._takes_logits = True

    def evaluation_loop(self, loader: StepLoader, *arguments: Any, metric_key_prefix: str = "eval", **more: Any) -> Any:
        self._groups = []
        output = super().evaluation_loop(loader, *arguments, metric_key_prefix=metric_key_prefix, **more)
        metrics = self._settled("eval")
        metrics.pop(EXACT_MATCH, None)
        if loader.dataset is self.eval_dataset:
            by_group = zip(*from_all_ranks(self._groups)[:: self._run.plan.context], strict=True)
            self.on_held_out(list(map(merged, by_group)))
        if self.compute_metrics and self._takes_logits:
            metrics |= {
                name: float(value) for name, value in self.compute_metrics(all_predictions(self._predictions)).items()
            }
            self._predictions.clear()
        prefix = f"{metric_key_prefix}_"
        output.metrics.update({prefix + name.removeprefix(prefix): value for name, value in metrics.items()})
        return output

    @property
    def _needs_logits(self) -> bool:
        return self._takes_logits and bool(self.row_metrics or self.compute_metrics)

    def _score_on(self, model: torch.nn.Module, step: Step) -> WeightedMeans:
        means = WeightedMeans()
        self._prepare_step(step["micro_batches"])
        for one in step["micro_batches"]:
            with self._gathering_nothing(), noting_likeliest_tokens(self.model) as noted:
                loss = super().prediction_step(model, self._on_device(one.batch), prediction_loss_only=True)[0]
            means.add(self.take_metrics("eval") | {"loss": loss.item()}, one.weights)
            if one.positions:
                for is_exact in exact_matches(self._run.recipe.rows, one.rows, noted):
                    means.add({EXACT_MATCH: is_exact}, {"loss": 1})
            if self._needs_logits:
                self._take_logits(model, one, means)
        return means

    def _take_logits(self, model: torch.nn.Module, one: MicroBatch, means: WeightedMeans) -> None:
        batch = self._on_device(self._labelled(one.batch, one.rows))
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
