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
    """The ids of the tokens that a run adds, with the tokenizer that has them and the token that ends a reply."""

    tokenizer: PreTrainedTokenizerBase
    ids: Sequence[int]
    stop_token_id: int

    def rows_needed(self, rows: int) -> int:
        """Return how many rows the embeddings need, given that they have `rows`. Many models have enough spare rows."""
        if all(token_id < rows for token_id in self.ids):
            return rows
        return len(self.tokenizer)

    def grow_embeddings(self, model: PreTrainedModel) -> None:
        """Add rows to the embeddings and the output head if the added tokens need them, and initialise those rows."""
        if not self.ids:
            return
        rows = model.get_input_embeddings().num_embeddings
        needed = self.rows_needed(rows)
        if needed == rows:
            return

        model.resize_token_embeddings(needed, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            for parameter in layer.parameters():
                self.initialise_rows(parameter.data, rows)

    def initialise_rows(self, values: Tensor, first: int) -> None:
        """Initialise the rows of `values` from `first` on, in place, to the mean of the rows before.

        A new stop token starts as a copy of EOS instead. Nothing is random, so all ranks agree.
        """
        import torch

        values[first:] = values[:first].mean(0, dtype=torch.float32)
        if self.stop_token_id >= first:
            values[self.stop_token_id] = values[self.tokenizer.eos_token_id]
