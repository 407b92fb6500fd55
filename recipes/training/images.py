"""Rows with images in training: their batches, and the vision towers' part in a step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from recipes.compat.models import causal_model, wrap_forward
from recipes.core.rows import Row
from recipes.images.references import images_of
from recipes.images.vision import Vision
from recipes.models.towers import attached_towers, decoder_of


@dataclass(frozen=True)
class WithImages:
    """Wraps one of TRL's collators, and adds the rows' images to its batches."""

    collate: Callable[[list[Row]], dict[str, Any]]
    vision: Vision

    def __call__(self, rows: list[Row]) -> dict[str, Any]:
        return with_images(self.collate(rows), rows, self.vision)


def with_images(batch: dict[str, Any], rows: Sequence[Row], vision: Vision) -> dict[str, Any]:
    """Return the batch with the model's inputs for the rows' images.

    A batch of pairs has the first sequence of every row before the second of any, and so needs the images twice.
    """
    images = [image for row in rows for image in images_of(row)]
    sequences_per_row = len(batch["input_ids"]) // len(rows)
    return batch | vision.inputs(batch["input_ids"], images * sequences_per_row)


def prepare_towers(model: nn.Module) -> None:
    """Make a model with a vision tower fit for training on several ranks, and checkpoint the tower's layers.

    All ranks must have gradients for the same weights. So those that only an image reaches get a zero from text too.
    """
    model = causal_model(model)
    of_text = {*decoder_of(model).modules(), *model.get_output_embeddings().modules()}
    of_images = [module for module in model.modules() if module not in of_text]
    model.get_input_embeddings().register_forward_hook(functools.partial(_giving_zero_gradients, of_images))

    for name in attached_towers(model):
        for layer in model.get_submodule(name).modules():
            if isinstance(layer, GradientCheckpointingLayer):
                wrap_forward(layer, _checkpointed)  # an image has many more patches than tokens


def _giving_zero_gradients(modules: list[nn.Module], embeddings: nn.Module, inputs: object, states: Tensor) -> Tensor:
    """Return the embedded text unchanged, but such that its backward pass gives these modules' weights a zero.

    This is a forward hook of the embeddings, and `modules` are those that only images reach. A rank whose rows have no
    image would otherwise lack their gradients, which the other ranks wait for.
    """
    weights = [weight for module in modules for weight in module.parameters(recurse=False) if weight.requires_grad]
    if weights and torch.is_grad_enabled():
        return _ZeroGradients.apply(states, *weights)
    return states


class _ZeroGradients(torch.autograd.Function):
    """Passes the states and their gradient through, and gives each of the weights a gradient of zeros."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, *weights: Tensor) -> Tensor:
        ctx.kinds = [(weight.shape, weight.dtype, weight.device) for weight in weights]
        return states.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        zeros = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.kinds]
        return gradient, *zeros


def _checkpointed(forward: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    """Call a layer's `forward` so that it keeps no activations, and is computed again in the backward pass."""
    if not torch.is_grad_enabled():
        return forward(*inputs, **named)
    return checkpoint(functools.partial(forward, **named), *inputs, use_reentrant=False)
