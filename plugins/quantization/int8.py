"""`quantization=int8`: a byte a weight and a scale for each row, by bitsandbytes' LLM.int8."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from recipes.core.quantizer import Quantizer

if TYPE_CHECKING:
    import torch


class _Int8(Quantizer):
    def loading_arguments(self, dtype: torch.dtype, double_quant: bool, *, defers: bool = False) -> dict[str, Any]:
        from transformers import BitsAndBytesConfig

        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}

    def mend(self, model: torch.nn.Module, *, under_dora: bool) -> None:
        for module in model.modules():
            if under_dora and hasattr(module, "init_8bit_state"):
                module.register_forward_pre_hook(_restore_scales)

    def round_trip(self, weight: torch.Tensor, double_quant: bool) -> torch.Tensor:
        from bitsandbytes.functional import int8_vectorwise_dequant, int8_vectorwise_quant

        return int8_vectorwise_dequant(*int8_vectorwise_quant(weight.half())[:2])

    def stored_bytes(self, outputs: int, inputs: int, itemsize: int, double_quant: bool) -> tuple[int, int]:
        return outputs * inputs, 4 * outputs


def _restore_scales(layer: torch.nn.Module, inputs: object) -> None:
    """On a CPU, DoRA replaces an int8 weight by a copy without its scales, which the layer would then take over."""
    if layer.weight.CB is not None and layer.weight.SCB is None:
        layer.weight.SCB = layer.state.SCB


INT8 = _Int8("int8", can_shard=False, is_fusable=False, batch_dependence="picks its outliers in each micro-batch")
