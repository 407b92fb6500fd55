"""What the base model's files have and a fully tuned model must keep, although training never held it."""

from __future__ import annotations

from typing import Any

import torch

from recipes.compat.stored_weights import StoredWeights
from recipes.core.run import Run
from recipes.models.hub import files_of, weight_files


def left_in_the_files(run: Run, model: Any) -> dict[str, torch.Tensor]:
    """A wrapper's other towers, and the tensors that transformers does not load."""
    if run.model.keeps_towers:
        return {}
    stored = StoredWeights(weight_files(files_of(run.model)), model)
    return {name: read(torch.float32) for name, read in stored.unused.items()}
