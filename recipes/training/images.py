"""Rows with images in training: their batches, and the towers' part in a step."""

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
    """Around one of TRL's collators, which puts the first sequence of every row before the second of any."""

    collate: Callable[[list[Row]], dict[str, Any]]
    vision: Vision

    def __call__(self, rows: list[Row]) -> dict[str, Any]:
        return with_images(self.collate(rows), rows, self.vision)


def with_images(batch: dict[str, Any], rows: Sequence[Row], vision: Vision) -> dict[str, Any]:
    images = [image for row in rows for image in images_of(row)]
    return batch | vision.inputs(batch["input_ids"], images * (len(batch["input_ids"]) // len(rows)))


def prepare_towers(model: nn.Module) -> None:
    """Ranks average the same gradients, so what only an image reaches must get one from text too: a zero."""
    model = causal_model(model)
    of_text = {*decoder_of(model).modules(), *model.get_output_embeddings().modules()}
    beside = [module for module in model.modules() if module not in of_text]
    model.get_input_embeddings().register_forward_hook(functools.partial(_reaching, beside))
    for tower in map(model.get_submodule, attached_towers(model)):
        for layer in (module for module in tower.modules() if isinstance(module, GradientCheckpointingLayer)):
            wrap_forward(layer, _checkpointed)  # an image has many more patches than tokens


def _reaching(modules: list[nn.Module], embeddings: nn.Module, inputs: object, states: Tensor) -> Tensor:
    weights = [weight for module in modules for weight in module.parameters(recurse=False) if weight.requires_grad]
    return _Reach.apply(states, *weights) if weights and torch.is_grad_enabled() else states


class _Reach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, *weights: Tensor) -> Tensor:
        ctx.kinds = [(weight.shape, weight.dtype, weight.device) for weight in weights]
        return states.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.kinds)


def _checkpointed(usual: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    if not torch.is_grad_enabled():
        return usual(*inputs, **named)
    return checkpoint(functools.partial(usual, **named), *inputs, use_reentrant=False)
