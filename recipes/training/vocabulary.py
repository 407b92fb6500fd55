"""Gives the tokens that a run adds their rows in the model's embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from recipes.core.run import PreparedData

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def make_room(model: PreTrainedModel, data: PreparedData) -> None:
    """A new token starts as the mean of the others, and a new stop token as EOS. Nothing is random, so ranks agree."""
    rows = model.get_input_embeddings().num_embeddings if data.added_token_ids else 0
    if all(token < rows for token in data.added_token_ids):
        return
    model.resize_token_embeddings(len(data.tokenizer), mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for values in (parameter.data for parameter in layer.parameters()):
            values[rows:] = values[:rows].mean(0, dtype=torch.float32)
            if data.stop_token_id >= rows:
                values[data.stop_token_id] = values[data.tokenizer.eos_token_id]
