"""Has DDP average the gradients after a step's micro-batches, rather than during the last."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def average_gradients(model: DistributedDataParallel) -> None:
    """Through a backward pass that adds nothing, so that DDP's buckets, options and hooks all apply."""
    real, model.module = model.module, _Reach([weight for weight in model.parameters() if weight.grad is not None])
    try:
        reached = model(None)  # on a GPU, DDP takes no call without an argument
    finally:
        model.module = real
    reached.backward()
    # It does this once, and talks as it does. Left to itself, it would do so in the next step's first micro-batch.
    model.reducer._rebuild_buckets()


class _Reach(nn.Module):
    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self._weights = weights

    def forward(self, _: None) -> Tensor:
        return _NoGradient.apply(*self._weights)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
