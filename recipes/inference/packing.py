"""Stores a model's linear layers in oneDNN's own layout, in which a CPU multiplies a few rows about twice as fast.

torch's plain matmul rearranges the weight at every call. For so few rows, that costs as much as the product.
"""

from __future__ import annotations

import functools

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor

from recipes.system.cpu import this_cpu

_TYPICAL_ROWS = 8  # oneDNN chooses the layout for so many rows, and it serves any number


class PackedLinear(torch.nn.Linear):
    """A linear layer for inference on a CPU, whose weight is packed."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        torch.nn.Module.__init__(self)  # the parent class would allocate a weight
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.bias = layer.bias
        self._packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_ROWS)

    @functools.cached_property
    def weight(self) -> Tensor:
        """The weight in the usual layout. It takes memory only in a layer whose model reads it directly."""
        return self._packed.to_dense()

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, self._packed, self.bias, "none", [], "")


def pack_linear_layers(model: torch.nn.Module) -> None:
    """Replace each plain linear layer that oneDNN can multiply on this CPU by a `PackedLinear`."""
    read_by_peft = _layers_that_peft_reads(model)
    names = [name for name, layer in model.named_modules() if _can_pack(layer) and name not in read_by_peft]
    for name in names:  # one at a time, so that each old weight is freed before the next is copied
        model.set_submodule(name, PackedLinear(model.get_submodule(name)))


def _layers_that_peft_reads(model: torch.nn.Module) -> set[str]:
    """Return the names of the layers whose weights PEFT may read directly, so that packing would hold them twice.

    Those are all layers inside its wrappers, except the base layer under plain LoRA.
    """
    names: set[str] = set()
    for name, wrapper in model.named_modules():
        if isinstance(wrapper, BaseTunerLayer | AuxiliaryTrainingWrapper):
            names.update(inner_name for inner_name, _ in wrapper.named_modules(prefix=name))
            if type(wrapper) is lora.Linear and not wrapper.lora_variant:
                names.remove(f"{name}.base_layer")
    return names


def _can_pack(layer: torch.nn.Module) -> bool:
    """Return whether a layer is a plain linear one on an x86 CPU that has instructions for its precision."""
    if type(layer) is not torch.nn.Linear or not layer.weight.is_cpu:
        return False
    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return layer.weight.dtype == torch.float32 or (layer.weight.dtype == torch.bfloat16 and this_cpu().has_bf16)
