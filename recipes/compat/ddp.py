"""Decides when DDP averages the gradients, and whether the trainer uses DDP at all."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from recipes.core.trainer import PluginTrainer


def keep_out_of_ddp(trainer: PluginTrainer) -> None:
    """Prepare the model now, with autocast but no wrapper. The trainer puts only an unprepared model into DDP."""
    prepare = trainer.accelerator.prepare_model
    trainer.model_wrapped = prepare(trainer.model, device_placement=False, evaluation_mode=True)


def average_gradients(model: DistributedDataParallel) -> None:
    """Average the gradients over the ranks, after a step's micro-batches rather than during the last.

    This goes through a backward pass that adds nothing, so that DDP's buckets, options and hooks all apply.
    """
    real = model.module
    model.module = _TouchWeights([weight for weight in real.parameters() if weight.grad is not None])
    try:
        reached = model(None)  # on a GPU, DDP takes no call without an argument
    finally:
        model.module = real
    reached.backward()
    # DDP rebuilds its buckets once, with a collective. Left to itself, it would in the next step's first micro-batch.
    model.reducer._rebuild_buckets()


class _TouchWeights(nn.Module):
    """A model whose output depends on these weights, so that DDP's hooks fire for them, but adds no gradient."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self._weights = weights

    def forward(self, _: None) -> Tensor:
        return _NoGradient.apply(*self._weights)


class _NoGradient(torch.autograd.Function):
    """Takes weights and returns zero. Its backward pass reaches each weight and gives it no gradient."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
