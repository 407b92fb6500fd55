"""Stores the frozen weights in 4 or 8 bits, through bitsandbytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from plugins.precision import compute_dtype
from recipes.core.config import Config
from recipes.core.plugin import Plugin
from recipes.core.run import Run

if TYPE_CHECKING:
    from torch import nn


class QuantizationPlugin(Plugin):
    def check(self, config: Config) -> Iterator[str]:
        if config.quantization.name in ("nf4", "int8") and not config.adapter.enabled:
            yield (
                f"quantization={config.quantization.name} freezes the weights, so adapter=none has nothing to train. "
                "Use adapter=lora, or quantization=none."
            )

    def model_arguments(self, run: Run) -> dict[str, Any]:
        from transformers import BitsAndBytesConfig

        if run.plan.quantization.value == "none" or run.plan.parallel.value == "fsdp":
            return {}
        if run.plan.quantization.value == "int8":
            return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
        nf4 = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=compute_dtype(run),
            bnb_4bit_use_double_quant=run.config.quantization.double_quant,
        )
        return {"quantization_config": nf4}

    def adapt_model(self, model: nn.Module, run: Run) -> nn.Module:
        if run.plan.quantization.value == "nf4" and run.plan.parallel.value == "fsdp":
            _quantize_on_first_move(model, run)
        for module in model.modules():
            # On a CPU with AVX-512 bf16, evaluation would repack the weights for a kernel that has no gradient.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
            if hasattr(module, "init_8bit_state") and run.config.adapter.name == "dora":
                module.register_forward_pre_hook(_restore_scales)
        return model


def _quantize_on_first_move(model: nn.Module, run: Run) -> None:
    """Swap in the 4-bit layers that `from_pretrained` would, but leave their weights in the mapped files for now."""
    import torch
    from bitsandbytes.nn import Linear4bit, Params4bit
    from transformers.pytorch_utils import Conv1D
    from transformers.quantizers.base import get_keys_to_not_convert
    from transformers.quantizers.quantizers_utils import should_convert_module

    dtype, kept = compute_dtype(run), [*get_keys_to_not_convert(model), *(model._keep_in_fp32_modules or ())]
    # FSDP shards only floating-point tensors, so the packed bits are stored as such.
    nf4 = {"quant_type": "nf4", "quant_storage": dtype, "compress_statistics": run.config.quantization.double_quant}
    for name, layer in list(model.named_modules()):
        if type(layer) in (torch.nn.Linear, Conv1D) and should_convert_module(name, kept):
            weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
            packed = Linear4bit(weight.shape[1], weight.shape[0], False, dtype, device="meta", **nf4)
            packed.weight, packed.bias = Params4bit(weight, requires_grad=False, module=packed, **nf4), layer.bias
            model.set_submodule(name, packed)
    model.is_loaded_in_4bit = True


def _restore_scales(layer: nn.Module, inputs: object) -> None:
    """On a CPU, DoRA replaces an int8 weight by a copy without its scales, which the layer would then take over."""
    if layer.weight.CB is not None and layer.weight.SCB is None:
        layer.weight.SCB = layer.state.SCB
