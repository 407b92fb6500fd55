"""Logits for a plugin's metrics and loss terms, row by row. TRL's fused head builds none, so the model runs again."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recipes.core.errors import UserError
from recipes.core.run import NO_LOSS
from recipes.core.trainer import RowMetric
from recipes.images.vision import IMAGE_INPUTS
from recipes.system.transfer import on_host, to_device

_MODEL_INPUTS = ("input_ids", "attention_mask", "position_ids", "seq_idx", "cu_seq_lens", "max_length", *IMAGE_INPUTS)


class _Span(NamedTuple):
    """Where a row lies in a batch. Rows that are joined all lie in line 0."""

    line: int
    tokens: slice


def rows_with_logits(model: torch.nn.Module, batch: dict[str, Any], count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the logits and the labels of a batch's first `count` rows, without padding or gradients."""
    with torch.no_grad():
        logits = _logits_of(model, batch)  # also for no rows, to keep in time with other ranks
    for line, tokens in _spans_of_rows(batch)[:count]:
        yield logits[line, tokens].float(), batch["labels"][line, tokens]


def learnt_logits(model: torch.nn.Module, batch: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """Return for each row of a batch the logits that predict its tokens with loss, and those tokens."""
    spans = _spans_of_rows(batch)
    logits = _logits_of(model, batch)
    labels = on_host(batch["labels"])
    has_loss = torch.zeros_like(labels, dtype=torch.bool)
    for line, tokens in spans:
        has_loss[line, tokens][1:] = labels[line, tokens][1:] != NO_LOSS  # nothing predicts a row's first token
    counts = [int(has_loss[line, tokens].sum()) for line, tokens in spans]

    # Picked out at once, since each slice of the logits would have a gradient as large as all of them.
    predicts_loss = has_loss.roll(-1, 1)
    places = to_device(predicts_loss.flatten().nonzero()[:, 0], logits.device)
    picked_logits = logits.flatten(0, 1).index_select(0, places).float()
    picked_labels = to_device(labels[has_loss], logits.device)
    return list(zip(picked_logits.split(counts), picked_labels.split(counts), strict=True))


def mean_loss_terms(
    model: torch.nn.Module, batch: dict[str, Any], terms: Mapping[str, RowMetric], *, by_row: bool
) -> dict[str, Tensor]:
    """Return each term's mean over a micro-batch, taken as the method's loss is: over rows, or else over tokens."""
    all_rows = learnt_logits(model, batch)
    rows = [(logits, labels) for logits, labels in all_rows if len(labels)]
    if by_row:
        weights = [1] * len(rows)
    else:
        weights = [len(labels) for _, labels in rows]
    first_logits, _ = all_rows[0]

    means = {}
    for name, term in terms.items():
        values = [term(logits, labels) for logits, labels in rows]
        if not all(torch.is_tensor(value) for value in values):
            raise UserError(f'the loss term "{name}" must return a tensor, or it would have no gradient.')
        total = sum(value.float().mean() * weight for value, weight in zip(values, weights, strict=True))
        # All ranks must go back through the whole model, also one whose rows the term does not touch.
        zero_through_model = first_logits[:0].sum()
        means[name] = (zero_through_model + total / max(sum(weights), 1)).to(batch["labels"].device)
    return means


def metric_values(metric: RowMetric, logits: Tensor, labels: Tensor) -> Tensor:
    """Call a metric on a whole row's tokens with loss, and return its values: one, or one for each token."""
    has_loss = labels[1:] != NO_LOSS
    values = metric(logits[:-1][has_loss], labels[1:][has_loss])
    return torch.as_tensor(values).flatten().float()


def _logits_of(model: torch.nn.Module, batch: dict[str, Any]) -> Tensor:
    """Run the model on the inputs that a batch has for it, and return the logits."""
    inputs = {name: value for name, value in batch.items() if name.startswith(_MODEL_INPUTS)}
    return model(**inputs, use_cache=False).logits


def _spans_of_rows(batch: dict[str, Any]) -> list[_Span]:
    """Return where each row lies in a batch, whether the rows are padded or joined into one line."""
    if "attention_mask" in batch:
        lengths = on_host(batch["attention_mask"]).sum(1).tolist()
        return [_Span(line, slice(length)) for line, length in enumerate(lengths)]
    bounds = batch["cu_seq_lens_q"].tolist()
    return [_Span(0, slice(start, end)) for start, end in itertools.pairwise(bounds)]
