"""Logits for a plugin's metrics and loss terms, row by row. TRL's fused head builds none, so the model runs again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import EvalPrediction

from recipes.core.errors import UserError
from recipes.core.rows import Row, RowKind
from recipes.core.run import NO_LOSS
from recipes.distributed.group import from_all_ranks
from recipes.images.vision import IMAGE_INPUTS
from recipes.system.transfer import on_host, to_device

# Takes one row's logits and labels, aligned so that logits[i] predicts labels[i], for the tokens that carry loss.
RowMetric = Callable[[Tensor, Tensor], Any]
_Span = tuple[int, slice]
_MODEL_INPUTS = ("input_ids", "attention_mask", "position_ids", "seq_idx", "cu_seq_lens", "max_length", *IMAGE_INPUTS)


def labelled_batch(batch: dict[str, Any], rows: list[Row], kind: RowKind) -> dict[str, Any]:
    """The collator's batch if it has labels, and else one of each row's first sequence."""
    if "labels" in batch:
        return batch
    sequences = [kind.sequences(row)[0] for row in rows]
    ids, labels = ([torch.tensor(one[name]) for one in sequences] for name in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=NO_LOSS),
    }


def rows_with_logits(model: torch.nn.Module, batch: dict[str, Any], count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The first rows' logits and labels, without padding."""
    with torch.no_grad():
        logits, labels, spans = _forward(model, batch)  # also for no rows, to keep in time with other ranks
    for span in spans[:count]:
        yield logits[span].float(), labels[span]


def learnt_logits(model: torch.nn.Module, batch: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """For each row, the logits that predict a token with loss, and those tokens."""
    logits, labels, spans = _forward(model, batch)
    labels = on_host(labels)
    has_loss = torch.zeros_like(labels, dtype=torch.bool)
    for row, span in spans:
        has_loss[row, span][1:] = labels[row, span][1:] != NO_LOSS
    counts = [int(has_loss[span].sum()) for span in spans]
    # Picked out at once, since each slice of the logits would have a gradient as large as all of them.
    places = to_device(has_loss.roll(-1, 1).flatten().nonzero()[:, 0], logits.device)
    picked = logits.flatten(0, 1).index_select(0, places).float()
    return list(zip(picked.split(counts), to_device(labels[has_loss], logits.device).split(counts), strict=True))


def loss_terms_of(
    model: torch.nn.Module, batch: dict[str, Any], terms: Mapping[str, RowMetric], *, by_row: bool
) -> dict[str, Tensor]:
    """Each term's mean over a micro-batch, taken as the loss's own is: over tokens, or over rows."""
    every = learnt_logits(model, batch)
    rows = [(logits, labels) for logits, labels in every if len(labels)]
    weights = [1 if by_row else len(labels) for _, labels in rows]
    means = {}
    for name, term in terms.items():
        values = [term(*row) for row in rows]
        if not all(map(torch.is_tensor, values)):
            raise UserError(f'the loss term "{name}" must return a tensor, or no gradient could come of it.')
        total = sum(value.float().mean() * weight for value, weight in zip(values, weights, strict=True))
        # All ranks must go back through the whole model, also one whose rows the term does not touch.
        means[name] = (every[0][0][:0].sum() + total / max(sum(weights), 1)).to(batch["labels"].device)
    return means


def _forward(model: torch.nn.Module, batch: dict[str, Any]) -> tuple[Tensor, Tensor, list[_Span]]:
    """The logits, the labels, and where each row lies in both."""
    inputs = {name: value for name, value in batch.items() if name.startswith(_MODEL_INPUTS)}
    if "attention_mask" in batch:
        spans = [(row, slice(length)) for row, length in enumerate(on_host(batch["attention_mask"]).sum(1).tolist())]
    else:
        spans = [(0, slice(start, end)) for start, end in itertools.pairwise(batch["cu_seq_lens_q"].tolist())]
    return model(**inputs, use_cache=False).logits, batch["labels"], spans


def scored(metric: RowMetric, logits: Tensor, labels: Tensor) -> Tensor:
    """The values that a metric gives a row: one, or one for each token."""
    has_loss = labels[1:] != NO_LOSS
    return torch.as_tensor(metric(logits[:-1][has_loss], labels[1:][has_loss])).flatten().float()


def all_predictions(mine: dict[tuple[int, int], tuple[Tensor, Tensor]]) -> EvalPrediction:
    """What `compute_metrics` takes: every rank's rows, in the order of the held-out set, padded with -100."""
    rows = {place: row for rank in from_all_ranks(mine) for place, row in rank.items()}
    predictions, labels = (
        pad_sequence([rows[place][part] for place in sorted(rows)], batch_first=True, padding_value=NO_LOSS).numpy()
        for part in (0, 1)
    )
    return EvalPrediction(predictions, labels)
