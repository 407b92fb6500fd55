"""A quantization describes itself: how it stores a frozen linear layer, and what that costs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Quantizer:
    """What `quantization.name` chooses. A plugin lists it in `provides`. This base class leaves weights as they are.

    Training, evaluation and export all ask it, so they see one model.
    """

    name: str = "none"
    can_shard: bool = True
    is_fusable: bool = True  # the fast path's LoRA layer can unpack it
    is_suggested: bool = False  # to a run that does not fit
    covers_experts: bool = False  # a mixture's, which are no linear layers
    batch_dependence: str | None = None  # why a row's result depends on the rows beside it, if it does

    @property
    def quantizes(self) -> bool:
        """Whether it changes how weights are stored, as every subclass does."""
        return type(self) is not Quantizer

    def loading_arguments(self, dtype: torch.dtype, double_quant: bool, *, defers: bool = False) -> dict[str, Any]:
        """Return the arguments that have `from_pretrained` quantize the model.

        A layout that loads on the host `defers` quantizing until each layer moves to its device.
        """
        return {}

    def mend(self, model: torch.nn.Module, *, under_dora: bool) -> None:
        """Make any changes that the quantized layers need once they are loaded."""

    def round_trip(self, weight: torch.Tensor, double_quant: bool) -> torch.Tensor:
        """Return a linear layer's weight, or a stack of experts, as the quantized model computes with it."""
        return weight

    def stored_bytes(self, outputs: int, inputs: int, itemsize: int, double_quant: bool) -> tuple[int, int]:
        """Return the bytes of a weight of this shape: of its values, and of its scales, which no layout shards."""
        return outputs * inputs * itemsize, 0
