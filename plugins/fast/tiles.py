"""Computes each MLP in tiles along the row, and again for the backward pass, to save memory.

The wide activations in the middle of the MLP then never exist for all tokens at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from plugins.fast.parts import Part, Parts
from recipes.compat.models import wrap_forward
from recipes.models.experts import dense_mlps
from recipes.models.towers import text_modules
from recipes.planning.activation_checkpointing import MLP_TILE


def tile_mlps(model: nn.Module, parts_on: Parts) -> None:
    """Wrap the text model's dense MLPs, so that they run in tiles whenever `Part.TILES` is on."""
    for mlp in set(dense_mlps(model)).intersection(text_modules(model)):
        wrap_forward(mlp, _in_tiles, parts_on)


def _in_tiles(original: Callable[[Tensor], Tensor], parts_on: Parts, x: Tensor) -> Tensor:
    """Run an MLP's `original` forward on a few tokens at a time, with each such tile under checkpointing."""
    if Part.TILES not in parts_on:
        return original(x)
    tokens = x.shape[:-1].numel()
    count = max(2, math.ceil(tokens / MLP_TILE))  # at least two, so that the check at start-up tries the tiling
    return torch.cat([checkpoint(original, tile, use_reentrant=False) for tile in x.chunk(count, -2)], -2)
