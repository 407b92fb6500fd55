"""Rows of tokens that transformers' `generate` extends together. Between its calls, rows may leave and join."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from recipes.compat.models import takes_standard_cache
from recipes.models import caches
from recipes.models.shared_opening import LEAST_SHARED_TOKENS, shared_opening
from recipes.system.transfer import on_host, to_device

_STATE_BESIDE_THE_CACHE = ("rope_deltas", "conv1d_state")  # of Qwen's vision models, and of RecurrentGemma


@dataclass
class Batch:
    """Tokens that are padded on the left, with the model's cache of as many of their columns as it has read."""

    ids: Tensor
    mask: Tensor
    padding_id: int
    cache: Any = None

    @classmethod
    def of(cls, model: torch.nn.Module, prompts: Sequence[Sequence[int]]) -> Batch:
        """Return a batch of the prompts, on the model's device."""
        rows = [torch.tensor(prompt) for prompt in prompts]
        padding_id = model.generation_config.eos_token_id[0]
        ids = pad_sequence(rows, batch_first=True, padding_value=padding_id, padding_side="left")
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
        return cls(to_device(ids, model.device), to_device(mask, model.device), padding_id)

    @classmethod
    def with_opening_read(cls, model: torch.nn.Module, prompts: Sequence[Sequence[int]]) -> Batch:
        """Return a batch of the prompts. If all open with the same long text, its cache is computed once for all.

        Such a text is a system message, or examples. `can_select_rows` must hold for the model.
        """
        batch = cls.of(model, prompts)
        paddings = [batch.width - len(prompt) for prompt in prompts]
        opening = shared_opening(prompts)
        is_worth_it = len(prompts) > 1 and len(opening) - max(paddings) >= LEAST_SHARED_TOKENS
        if not (is_worth_it and caches.holds_only_keys_of_every_column(DynamicCache(config=model.config))):
            return batch

        read = cls.of(model, [opening])
        read.generate(model, 1)
        if caches.is_joinable(read.cache, len(opening)):
            caches.copy_row_after_padding(read.cache, paddings)
            batch.cache = read.cache
        return batch

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.ids.shape[1]

    def generate(self, model: torch.nn.Module, max_new_tokens: int, **options: Any) -> None:
        """Add up to so many columns of tokens. `options` are passed to the model's `generate`."""
        if self.cache is not None:
            options["cache"] = self.cache
        output = model.generate(
            input_ids=self.ids,
            attention_mask=self.mask,
            max_new_tokens=max_new_tokens,
            return_dict_in_generate=True,
            **options,
        )
        self.ids = output.sequences
        self.mask = pad(self.mask, (0, self.width - self.mask.shape[1]), value=1)
        self.cache = output.get("cache")

    def prefill(self, model: torch.nn.Module) -> None:
        """Compute the cache of a new batch without adding a token, so that copies of a row can share that work.

        This does nothing if a row has a single token, since the model would then be run on padding alone.
        """
        shortest_row = on_host(self.mask).sum(1).min()
        is_read = self.cache is not None and self.cache.get_seq_length() == self.width - 1
        if shortest_row > 1 and not is_read:
            all_but_last = Batch(self.ids[:, :-1], self.mask[:, :-1], self.padding_id, self.cache)
            all_but_last.generate(model, 1)
            self.cache = all_but_last.cache

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Keep the rows at these indices, which may repeat."""
        indices = to_device(torch.tensor(rows), self.ids.device)
        self.ids = self.ids[indices]
        self.mask = self.mask[indices]
        if self.cache is not None:
            self.cache.reorder_cache(indices)

    def copy_of_rows(self, rows: Sequence[int]) -> Batch:
        """Return a new batch of the rows at these indices, which may repeat."""
        other = Batch(self.ids, self.mask, self.padding_id, copy.deepcopy(self.cache))
        other.keep_rows(rows)
        return other

    def can_join(self) -> bool:
        """Return whether the cache is of a kind that `set_width` and `append` can work on."""
        return caches.is_joinable(self.cache, self.width - 1)

    def set_width(self, width: int) -> None:
        """Add or remove padding on the left. No row may be longer than `width`, and `can_join` must hold."""
        padding = (width - self.width, 0)  # a negative number cuts
        self.ids = pad(self.ids, padding, value=self.padding_id)
        self.mask = pad(self.mask, padding)
        caches.set_width(self.cache, width - 1)

    def append(self, other: Batch) -> None:
        """Add the rows of another batch after these. `can_join` must hold for both."""
        width = max(self.width, other.width)
        self.set_width(width)
        other.set_width(width)
        self.ids = torch.cat([self.ids, other.ids])
        self.mask = torch.cat([self.mask, other.mask])
        caches.append_rows(self.cache, other.cache)


def can_select_rows(model: torch.nn.Module) -> bool:
    """Return whether `generate` can go on from a cache of which rows have been dropped or repeated.

    It cannot if the model has a cache of its own kind, as RWKV has, or keeps some state of the batch beside its cache.
    A model without any attention, such as Mamba, misreads the padding when it goes on.
    """
    if any(hasattr(module, name) for module in model.modules() for name in _STATE_BESIDE_THE_CACHE):
        return False
    if not takes_standard_cache(model):
        return False
    return caches.has_attention(DynamicCache(config=model.config))
