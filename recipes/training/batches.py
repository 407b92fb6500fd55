"""Tensors of rows that TRL's collators do not make: padded token ids with their labels, and their images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from recipes.core.rows import Row
from recipes.core.run import NO_LOSS, Run
from recipes.system.transfer import to_device
from recipes.training.images import with_images


def padded_batch(sequences: Sequence[Row]) -> dict[str, Any]:
    """Return the `input_ids`, `attention_mask` and `labels` of these sequences, padded on the right."""
    ids = [torch.tensor(sequence["input_ids"]) for sequence in sequences]
    labels = [torch.tensor(sequence["labels"]) for sequence in sequences]
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=NO_LOSS),
    }


def batch_for_logits(run: Run, batch: dict[str, Any], rows: list[Row]) -> dict[str, Any]:
    """Return a batch with labels, from which a plugin's metrics and loss terms get their logits.

    That is the collator's own batch if it has labels, and else a new one of each row's first sequence.
    """
    if "labels" in batch:
        return batch
    labelled = padded_batch([run.recipe.rows.sequences(row)[0] for row in rows])
    if run.data.vision:
        return with_images(labelled, rows, run.data.vision)
    return labelled


def on_device(batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the batch with its tensors on the device. Unlike the trainer's own copy, this does not wait for a GPU."""
    moved = dict(batch)
    for name, value in batch.items():
        if torch.is_tensor(value):
            moved[name] = to_device(value, device)
    return moved
