"""Gives the tokens that a run adds their rows in the model's embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


@dataclass(frozen=True)
class AddedTokens:
    tokenizer: PreTrainedTokenizerBase
    ids: Sequence[int]
    stop_token_id: int

    def rows_needed(self, rows: int) -> int:
        """Many models have spare rows, which then do."""
        return rows if all(token < rows for token in self.ids) else len(self.tokenizer)

    def grow_embeddings(self, model: PreTrainedModel) -> None:
        rows = model.get_input_embeddings().num_embeddings if self.ids else 0
        if self.rows_needed(rows) == rows:
            return
        model.resize_token_embeddings(self.rows_needed(rows), mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            for parameter in layer.parameters():
                self.start_rows(parameter.data, rows)

    def start_rows(self, values: Tensor, first: int) -> None:
        """A new token starts as the mean of the others, a new stop token as EOS. Nothing is random, so ranks agree."""
        import torch

        values[first:] = values[:first].mean(0, dtype=torch.float32)
        if self.stop_token_id >= first:
            values[self.stop_token_id] = values[self.tokenizer.eos_token_id]
