"""Scores the held-out rows, each once and by its own weight, however they are spread over ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import EvalPrediction

from recipes.compat.trainer import Batch
from recipes.core.rows import Row, RowKind
from recipes.core.run import NO_LOSS, MicroBatchLimit
from recipes.core.trainer import RankState, RowMetric
from recipes.data.row_kinds.completions import learnt_ids
from recipes.distributed.group import from_all_ranks
from recipes.distributed.watchdog import pulse
from recipes.training.batches import batch_for_logits, on_device
from recipes.training.logits import metric_values, rows_with_logits
from recipes.training.steps import MicroBatch, Step
from recipes.training.weighted_means import WeightedMeans, merged

EXACT_MATCH = "exact replies"  # among a group's means. Only the curve keeps it
_TOKENS_WITH_LOGITS = 2048  # in a micro-batch, where a metric needs a whole vocabulary's logits for each token

# Takes the training step, and the means of each group of held-out rows that was scored together.
HeldOutListener = Callable[[int, list[WeightedMeans]], object]


@dataclass(frozen=True)
class LogitMetrics:
    """The held-out metrics that plugins add. They need logits, and so one more forward pass."""

    row_metrics: Mapping[str, RowMetric] = field(default_factory=dict)
    # As transformers' `compute_metrics` and `preprocess_logits_for_metrics`.
    compute_metrics: Callable[[EvalPrediction], Mapping[str, float]] | None = None
    preprocess_logits: Callable[[Tensor, Tensor], Tensor] | None = None

    @property
    def has_any(self) -> bool:
        return bool(self.row_metrics or self.compute_metrics)

    def limit_within(self, usual: MicroBatchLimit) -> MicroBatchLimit:
        """Return the limit for held-out micro-batches: the usual one, or a smaller one if logits must be held."""
        if usual.tokens and self.has_any:
            return MicroBatchLimit(tokens=min(usual.tokens, _TOKENS_WITH_LOGITS))
        return usual


class HeldOutScorer:
    """Scores and adds up the steps of one evaluation. All ranks call its methods together."""

    def __init__(
        self,
        forward_pass: Callable[[torch.nn.Module, Batch], Tensor],
        take_metrics: Callable[[str], dict[str, float]],
        logit_metrics: LogitMetrics,
    ) -> None:
        self._forward_pass = forward_pass
        self._take_metrics = take_metrics
        self._logit_metrics = logit_metrics
        self._steps: list[WeightedMeans] = []  # this rank's part of each
        # For `compute_metrics`: a row's logits and labels, by its step and its position in that step.
        self._predictions: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def score_step(self, rank: RankState, model: torch.nn.Module, step: Step) -> WeightedMeans:
        """Return the means of this rank's micro-batches of a step. They count once `add_step` is given them."""
        means = WeightedMeans()
        for micro_batch in step["micro_batches"]:
            with _noting_likeliest_tokens(rank.model) as are_likeliest:
                loss = self._forward_pass(model, on_device(micro_batch.batch, rank.device))
            pulse()
            means.add(self._take_metrics("eval") | {"loss": loss.item()}, micro_batch.weights)

            if micro_batch.positions:
                for is_exact in _exact_matches(rank.run.recipe.rows, micro_batch.rows, are_likeliest):
                    means.add({EXACT_MATCH: is_exact}, {"loss": 1})
            if self._logit_metrics.has_any:
                self._score_logits(rank, model, micro_batch, means)
        return means

    def add_step(self, means: WeightedMeans) -> None:
        """Count a step's means, once no rank needs to score that step again."""
        self._steps.append(means)

    def means(self) -> dict[str, float]:
        """Return the mean of the loss and of each metric, over all steps and ranks."""
        means = merged(self._steps).settle()
        means.pop(EXACT_MATCH, None)
        return means

    def groups(self, ranks_per_row: int) -> list[WeightedMeans]:
        """Return each step's means over all ranks. Of the ranks that share each row, one is counted."""
        steps_of_each_rank = from_all_ranks(self._steps)[::ranks_per_row]
        return [merged(parts) for parts in zip(*steps_of_each_rank, strict=True)]

    def computed_metrics(self) -> dict[str, float]:
        """Return what a plugin's `compute_metrics` makes of all ranks' rows, in their order and padded with -100."""
        if self._logit_metrics.compute_metrics is None:
            return {}
        predictions = {}
        for of_rank in from_all_ranks(self._predictions):
            predictions.update(of_rank)
        in_order = [predictions[place] for place in sorted(predictions)]
        logits = pad_sequence([logits for logits, _ in in_order], batch_first=True, padding_value=NO_LOSS)
        labels = pad_sequence([labels for _, labels in in_order], batch_first=True, padding_value=NO_LOSS)

        metrics = self._logit_metrics.compute_metrics(EvalPrediction(logits.numpy(), labels.numpy()))
        return {name: float(value) for name, value in metrics.items()}

    def _score_logits(
        self, rank: RankState, model: torch.nn.Module, micro_batch: MicroBatch, means: WeightedMeans
    ) -> None:
        """Compute a micro-batch's logits, add each row metric to `means`, and keep what `compute_metrics` needs."""
        metrics = self._logit_metrics
        batch = on_device(batch_for_logits(rank.run, micro_batch.batch, micro_batch.rows), rank.device)
        rows = rows_with_logits(model, batch, len(micro_batch.positions))
        for (logits, labels), position in zip(rows, micro_batch.positions, strict=True):
            for name, metric in metrics.row_metrics.items():
                values = metric_values(metric, logits, labels)
                means.add({name: values.mean().item()}, {"loss": len(values)})
            if metrics.compute_metrics:
                if metrics.preprocess_logits:
                    logits = metrics.preprocess_logits(logits[None], labels[None])[0]
                place = (len(self._steps), position)
                self._predictions[place] = (logits.to("cpu", copy=True), labels.to("cpu", copy=True))


@contextmanager
def _noting_likeliest_tokens(model: torch.nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that gets, for each call of TRL's fused head, whether each token with loss is the likeliest."""
    noted: list[Tensor] = []

    def note(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if getattr(output, "is_top1", None) is not None:
            noted.append(output.is_top1.cpu()[output.label_mask.cpu().bool()])

    with model.register_forward_hook(note):
        yield noted


def _exact_matches(kind: RowKind, rows: Sequence[Row], are_likeliest: Sequence[Tensor]) -> list[bool]:
    """Return for each row whether the model gets its reply exactly right, or nothing for rows that it does not imitate.

    Greedy decoding writes the reply just where each of its tokens is the likeliest, so nothing is generated.
    """
    has_one_reply = kind.imitates and not kind.first_sequence
    if not (has_one_reply and are_likeliest):
        return []
    counts = [len(learnt_ids(row)) for row in rows]
    if sum(counts) != len(are_likeliest[-1]):  # a user's recipe may score other tokens
        return []
    return [bool(of_row.all()) for of_row in are_likeliest[-1].split(counts)]
