"""Logits for a plugin's metrics and loss terms, row by row. TRL's fused head builds none, so they need a pass."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import EvalPrediction

from recipes.core.errors import UserError
from recipes.core.ranks.group import from_all_ranks
from recipes.core.run import NO_LOSS
from recipes.training.steps import Pass

# Takes one row's logits and labels, aligned so that logits[i] predicts labels[i], for the tokens that carry loss.
RowMetric = Callable[[torch.Tensor, torch.Tensor], Any]
_Span = tuple[int, slice]
_MODEL_INPUTS = ("input_ids", "attention_mask", "position_ids", "seq_idx", "cu_seq_lens", "max_length")


def rows_with_logits(
    model: torch.nn.Module, batch: dict[str, Any], one: Pass
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each row's logits and labels, without padding. For a pair, those of the chosen side."""
    with torch.no_grad():
        logits, labels, spans = _forward(model, batch)  # also for no rows, to keep in time with other ranks
    for span in spans[: len(one.rows)]:
        yield logits[span].float(), labels[span]


def loss_terms_of(
    model: torch.nn.Module, batch: dict[str, Any], terms: Mapping[str, RowMetric]
) -> dict[str, torch.Tensor]:
    """Each term's mean over a pass, taken as the loss's own is: over tokens, or over pairs."""
    logits, labels, spans = _forward(model, batch)
    has_loss = torch.zeros_like(labels, dtype=torch.bool)
    for row, span in spans:
        has_loss[row, span][1:] = labels[row, span][1:] != NO_LOSS
    counts = [count for span in spans if (count := int(has_loss[span].sum()))]
    # Picked out at once, since each slice of the logits would have a gradient as large as all of them.
    picked = logits[has_loss.roll(-1, 1).to(logits.device)].float()
    rows = list(zip(picked.split(counts), labels[has_loss].to(logits.device).split(counts), strict=True))
    weights = counts if "labels" in batch else [1] * len(counts)
    means = {}
    for name, term in terms.items():
        values = [term(*row) for row in rows]
        if not all(map(torch.is_tensor, values)):
            raise UserError(f'the loss term "{name}" must return a tensor, or no gradient could come of it.')
        total = sum(value.float().mean() * weight for value, weight in zip(values, weights, strict=True))
        # All ranks must go back through the whole model, also one whose rows the term does not touch.
        means[name] = (picked[:0].sum() + total / max(sum(weights), 1)).to(labels.device)
    return means


def _forward(model: torch.nn.Module, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor, list[_Span]]:
    """The logits, the labels, and where each row lies in both."""
    if "labels" not in batch:  # pairs, whose chosen sides come first
        batch = {name: batch[name].chunk(2)[0] for name in ("input_ids", "attention_mask", "completion_mask")}
        batch["labels"] = batch["input_ids"].where(batch["completion_mask"] == 1, NO_LOSS)
    inputs = {name: value for name, value in batch.items() if name.startswith(_MODEL_INPUTS)}
    if "attention_mask" in batch:
        spans = [(row, slice(length)) for row, length in enumerate(batch["attention_mask"].sum(1).tolist())]
    else:
        spans = [(0, slice(start, end)) for start, end in itertools.pairwise(batch["cu_seq_lens_q"].tolist())]
    return model(**inputs, use_cache=False).logits, batch["labels"], spans


def scored(metric: RowMetric, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The values that a metric gives a row: one, or one for each token."""
    has_loss = labels[1:] != NO_LOSS
    return torch.as_tensor(metric(logits[:-1][has_loss], labels[1:][has_loss])).flatten().float()


def all_predictions(mine: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]]) -> EvalPrediction:
    """What `compute_metrics` takes: every rank's rows, in the order of the held-out set, padded with -100."""
    rows = {place: row for rank in from_all_ranks(mine) for place, row in rank.items()}
    predictions, labels = (
        pad_sequence([rows[place][part] for place in sorted(rows)], batch_first=True, padding_value=NO_LOSS).numpy()
        for part in (0, 1)
    )
    return EvalPrediction(predictions, labels)
