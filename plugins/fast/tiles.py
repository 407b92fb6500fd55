"""Computes each MLP in tiles along the row, and again for the backward pass, so its wide middle is never whole."""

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


def tile_mlps(model: nn.Module, on: Parts) -> None:
    for mlp in set(dense_mlps(model)).intersection(text_modules(model)):
        wrap_forward(mlp, _in_tiles, on)


def _in_tiles(usual: Callable[[Tensor], Tensor], on: Parts, x: Tensor) -> Tensor:
    """At least two, so that the check at start-up meets them."""
    if Part.TILES not in on:
        return usual(x)
    tiles = x.chunk(max(2, math.ceil(x.shape[:-1].numel() / MLP_TILE)), -2)
    return torch.cat([checkpoint(usual, tile, use_reentrant=False) for tile in tiles], -2)
