"""`quantization=nf4`: four bits a weight and a scale for each block, through bitsandbytes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from recipes.compat.models import quantizable_layers
from recipes.core.quantizer import Quantizer

if TYPE_CHECKING:
    import torch

_BLOCK, _SCALE_BLOCK = 64, 256


class _Nf4(Quantizer):
    def loading_arguments(self, dtype: torch.dtype, double_quant: bool) -> dict[str, Any]:
        from transformers import BitsAndBytesConfig

        options = {"bnb_4bit_compute_dtype": dtype, "bnb_4bit_use_double_quant": double_quant}
        return {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)}

    def defer(self, model: torch.nn.Module, dtype: torch.dtype, double_quant: bool) -> None:
        """Swap in the layers that `from_pretrained` would, but leave their weights in the mapped files for now."""
        import torch
        from bitsandbytes.nn import Linear4bit, Params4bit
        from transformers.pytorch_utils import Conv1D

        # FSDP shards only floating-point tensors, so the packed bits are stored as such. Some then spell a NaN, which
        # CUDA's `_foreach_copy_` rewrites if it is of 16 bits, since it copies those through fp32.
        nf4 = {"quant_type": "nf4", "quant_storage": torch.float32, "compress_statistics": double_quant}
        for name, layer in quantizable_layers(model):
            weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
            packed = Linear4bit(weight.shape[1], weight.shape[0], False, dtype, device="meta", **nf4)
            packed.weight, packed.bias = Params4bit(weight, requires_grad=False, module=packed, **nf4), layer.bias
            model.set_submodule(name, packed)
        model.is_loaded_in_4bit = True

    def mend(self, model: torch.nn.Module, *, under_dora: bool) -> None:
        """On a CPU with AVX-512 bf16, evaluation would repack the weights for a kernel that has no gradient."""
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False

    def round_trip(self, weight: torch.Tensor, double_quant: bool) -> torch.Tensor:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        return dequantize_4bit(*quantize_4bit(weight, quant_type="nf4", compress_statistics=double_quant))

    def stored_bytes(self, outputs: int, inputs: int, itemsize: int, double_quant: bool) -> tuple[int, int]:
        blocks, codes = -(-outputs * inputs // _BLOCK), 4 * 16
        scales = blocks + 4 * -(-blocks // _SCALE_BLOCK) + 4 * 256 + 4 if double_quant else 4 * blocks
        return -(-outputs * inputs // 2), scales + codes


NF4 = _Nf4("nf4", is_suggested=True)
