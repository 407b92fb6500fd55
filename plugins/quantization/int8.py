"""`quantization=int8`: a byte a weight and a scale for each row, by bitsandbytes' LLM.int8."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from recipes.core.quantizer import Quantizer

if TYPE_CHECKING:
    import torch


class _Int8(Quantizer):
    """Stores linear layers in bitsandbytes' 8 bits."""

    def loading_arguments(self, dtype: torch.dtype, double_quant: bool, *, defers: bool = False) -> dict[str, Any]:
        """Return the arguments that make `from_pretrained` load the model in 8 bits."""
        from transformers import BitsAndBytesConfig

        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}

    def mend(self, model: torch.nn.Module, *, under_dora: bool) -> None:
        """Under DoRA, make each int8 layer restore its weight's scales before every call."""
        if not under_dora:
            return
        for module in model.modules():
            if hasattr(module, "init_8bit_state"):
                module.register_forward_pre_hook(_restore_scales)

    def round_trip(self, weight: torch.Tensor, double_quant: bool) -> torch.Tensor:
        """Return the weight after quantizing it to int8 and dequantizing it again."""
        from bitsandbytes.functional import int8_vectorwise_dequant, int8_vectorwise_quant

        values, row_scales = int8_vectorwise_quant(weight.half())[:2]
        return int8_vectorwise_dequant(values, row_scales)

    def stored_bytes(self, outputs: int, inputs: int, itemsize: int, double_quant: bool) -> tuple[int, int]:
        """Return the bytes of a weight's values, one each, and of its scales, one fp32 number for each row."""
        return outputs * inputs, 4 * outputs


def _restore_scales(layer: torch.nn.Module, inputs: object) -> None:
    """Give an int8 layer's weight its scales (`SCB`) back, from the layer's state, if it has lost them.

    On a CPU, DoRA replaces the weight by a copy without scales, and the layer would then lose its own as well.
    """
    if layer.weight.CB is not None and layer.weight.SCB is None:
        layer.weight.SCB = layer.state.SCB


INT8 = _Int8("int8", can_shard=False, is_fusable=False, batch_dependence="picks its outliers in each micro-batch")
