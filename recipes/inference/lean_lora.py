"""Gives the LoRA layers that stay apart from their weights a forward pass with less work for Python.

PEFT's own checks its arguments and looks its parts up at every call. For one token of each reply, that takes longer
than the layer's products.
"""

from __future__ import annotations

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.functional import linear

_ADAPTER = "default"  # PEFT's name for the adapter that a model is loaded with
_LINEAR_LAYERS = ("Linear", "Linear4bit", "Linear8bitLt")  # by name, since the last two would import bitsandbytes


class LeanForward:
    """The forward pass of one layer of plain LoRA, for inference."""

    def __init__(self, layer: LoraLayer) -> None:
        self._layer = layer
        self._base_layer = layer.get_base_layer()
        self._down = layer.lora_A[_ADAPTER].weight
        self._up = layer.lora_B[_ADAPTER].weight
        self._scale = layer.scaling[_ADAPTER]

    def __call__(self, x: Tensor) -> Tensor:
        """Return the base layer's output plus the adapter's. If that adapter is not in use, leave the layer to PEFT."""
        layer = self._layer
        if layer.disable_adapters or layer.active_adapters != [_ADAPTER]:
            return type(layer).forward(layer, x)
        output = self._base_layer(x)
        update = linear(linear(x.to(self._down.dtype), self._down), self._up)
        return output.add(update.to(output.dtype), alpha=self._scale)


def use_lean_forward(model: torch.nn.Module) -> None:
    """Give each linear layer of plain LoRA a `LeanForward`. Their base layers must not be replaced after this."""
    for layer in model.modules():
        is_linear_lora = isinstance(layer, LoraLayer) and type(layer).__name__ in _LINEAR_LAYERS
        if not is_linear_lora or _ADAPTER not in layer.lora_A:
            continue
        is_plain = not layer.lora_variant and not any(layer.lora_bias.values())
        has_device_hook = "forward" in vars(layer)
        if is_plain and not has_device_hook:
            layer.forward = LeanForward(layer)
