"""`quantization=nf4`: four bits a weight and a scale for each block, through bitsandbytes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from recipes.core.quantizer import Quantizer

if TYPE_CHECKING:
    import torch

_BLOCK, _SCALE_BLOCK = 64, 256


class _Nf4(Quantizer):
    def loading_arguments(self, dtype: torch.dtype, double_quant: bool, *, defers: bool = False) -> dict[str, Any]:
        from plugins.quantization.nf4_loading import Nf4Config

        config = Nf4Config(dtype, double_quant, covers_experts=self.covers_experts, defers=defers)
        return {"quantization_config": config}

    def mend(self, model: torch.nn.Module, *, under_dora: bool) -> None:
        """On a CPU with AVX-512 bf16, evaluation would repack the weights for a kernel that has no gradient."""
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False

    def round_trip(self, weight: torch.Tensor, double_quant: bool) -> torch.Tensor:
        from plugins.quantization.nf4_loading import Nf4Stack

        stack = Nf4Stack(weight, double_quant)
        return stack.unpack(stack.take_bits())

    def stored_bytes(self, outputs: int, inputs: int, itemsize: int, double_quant: bool) -> tuple[int, int]:
        blocks, codes = -(-outputs * inputs // _BLOCK), 4 * 16
        scales = blocks + 4 * -(-blocks // _SCALE_BLOCK) + 4 * 256 + 4 if double_quant else 4 * blocks
        return -(-outputs * inputs // 2), scales + codes


NF4 = _Nf4("nf4", is_suggested=True, covers_experts=True)
