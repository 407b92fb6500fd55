"""Joins two of transformers' caches of keys, values and recurrent states.

Every row of a cache is padded on the left, so that all rows end in the same column.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import (
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

# A model's own subclass of one of these may hold more than this module knows of.
_JOINABLE_LAYERS = (
    DummyLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)


def has_attention(cache: DynamicCache) -> bool:
    """Return whether a new cache has a layer for keys and values. One without layers adds such layers as it is used."""
    return not cache.layers or any(isinstance(layer, DynamicLayer) for layer in cache.layers)


def is_joinable(cache: Any, width: int) -> bool:
    """Return whether `set_width` and `append_rows` know all that a cache of `width` columns of tokens holds."""
    if type(cache) is not DynamicCache:
        return False
    for layer in cache.layers:
        if type(layer) not in _JOINABLE_LAYERS:
            return False
        if _has_keys(layer) and layer.keys.shape[-2] != _stored_columns(layer, width):  # as in cross-attention
            return False
    return True


def set_width(cache: DynamicCache, width: int) -> None:
    """Add or remove padding on the left, so that the cache stands for `width` columns of tokens."""
    for layer in cache.layers:
        if isinstance(layer, DynamicSlidingWindowLayer):
            layer.cumulative_length = width
        if _has_keys(layer) and layer.keys.shape[-2] != _stored_columns(layer, width):
            padding = (0, 0, _stored_columns(layer, width) - layer.keys.shape[-2], 0)  # a negative number cuts
            layer.keys = pad(layer.keys, padding)
            layer.values = pad(layer.values, padding)
        if isinstance(layer, LinearAttentionLayer):
            layer.cumulative_length_linear = torch.full_like(layer.cumulative_length_linear, width)


def append_rows(cache: DynamicCache, other: DynamicCache) -> None:
    """Add the rows of `other`, which has the same width, after those of `cache`."""
    for layer, other_layer in zip(cache.layers, other.layers, strict=True):
        if _has_keys(layer):
            layer.keys = torch.cat([layer.keys, other_layer.keys])
            layer.values = torch.cat([layer.values, other_layer.values])
        if isinstance(layer, LinearAttentionLayer):
            _append_states(layer.conv_states, other_layer.conv_states)
            _append_states(layer.recurrent_states, other_layer.recurrent_states)


def holds_only_keys_of_every_column(cache: DynamicCache) -> bool:
    """Return whether each layer is one of full attention, so that the first columns do not depend on the last."""
    return all(type(layer) is DynamicLayer for layer in cache.layers)


def copy_row_after_padding(cache: DynamicCache, paddings: Sequence[int]) -> None:
    """Turn a cache of one row into a row for each of `paddings`, moved right by so many columns and cut at the end."""
    for layer in cache.layers:
        if _has_keys(layer):
            layer.keys = torch.cat([pad(layer.keys, (0, 0, padding, -padding)) for padding in paddings])
            layer.values = torch.cat([pad(layer.values, (0, 0, padding, -padding)) for padding in paddings])


def _has_keys(layer: Any) -> bool:
    """Return whether a layer holds keys and values. One that uses another layer's holds none."""
    return isinstance(layer, DynamicLayer) and layer.is_initialized


def _stored_columns(layer: DynamicLayer, width: int) -> int:
    """Return for how many of `width` columns a layer keeps keys and values."""
    if isinstance(layer, DynamicSlidingWindowLayer):
        return min(width, layer.sliding_window - 1)
    return width


def _append_states(states: dict[int, Tensor | None], other: dict[int, Tensor | None]) -> None:
    """Add the rows of each of the `other` states of a recurrent layer to the state with the same number."""
    for number, state in states.items():
        if state is not None:
            states[number] = torch.cat([state, other[number]])
