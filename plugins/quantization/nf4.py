"""`quantization=nf4`: four bits a weight and a scale for each block, through bitsandbytes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from recipes.core.quantizer import Quantizer

if TYPE_CHECKING:
    import torch

_WEIGHTS_PER_BLOCK = 64  # which share a scale
_SCALES_PER_BLOCK = 256  # which, under double quantization, share a scale of their own
_FP32_BYTES = 4


class _Nf4(Quantizer):
    """Stores linear layers, and a mixture's experts, in bitsandbytes' 4-bit NormalFloat."""

    def loading_arguments(self, dtype: torch.dtype, double_quant: bool, *, defers: bool = False) -> dict[str, Any]:
        """Return the arguments that make `from_pretrained` load the model in NF4."""
        from plugins.quantization.nf4_loading import Nf4Config

        config = Nf4Config(dtype, double_quant, covers_experts=self.covers_experts, defers=defers)
        return {"quantization_config": config}

    def mend(self, model: torch.nn.Module, *, under_dora: bool) -> None:
        """Turn off bitsandbytes' kernel for CPUs with AVX-512 bf16.

        Evaluation would repack the weights for that kernel, which has no gradient.
        """
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False

    def round_trip(self, weight: torch.Tensor, double_quant: bool) -> torch.Tensor:
        """Return the weight after quantizing it to NF4 and dequantizing it again."""
        from plugins.quantization.nf4_loading import Nf4Stack

        stack = Nf4Stack(weight, double_quant)
        return stack.unpack(stack.take_bits())

    def stored_bytes(self, outputs: int, inputs: int, itemsize: int, double_quant: bool) -> tuple[int, int]:
        """Return the bytes of a weight's 4-bit values, and the bytes of its scales and lookup tables."""
        weights = outputs * inputs
        blocks = _divide_rounding_up(weights, _WEIGHTS_PER_BLOCK)
        table_bytes = 16 * _FP32_BYTES  # what each 4-bit value stands for
        if double_quant:
            # A scale takes one byte. The scales then have scales of their own, a table of 256 values and an offset.
            fp32_numbers = _divide_rounding_up(blocks, _SCALES_PER_BLOCK) + 256 + 1
            scale_bytes = blocks + fp32_numbers * _FP32_BYTES
        else:
            scale_bytes = blocks * _FP32_BYTES
        return _divide_rounding_up(weights, 2), scale_bytes + table_bytes


def _divide_rounding_up(number: int, divisor: int) -> int:
    return (number + divisor - 1) // divisor


NF4 = _Nf4("nf4", is_suggested=True, covers_experts=True)
