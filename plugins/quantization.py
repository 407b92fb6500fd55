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

        if run.plan.quantization.value == "none":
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
        for module in model.modules():
            # On a CPU with AVX-512 bf16, evaluation would repack the weights for a kernel that has no gradient.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
            if hasattr(module, "init_8bit_state") and run.config.adapter.name == "dora":
                module.register_forward_pre_hook(_restore_scales)
        return model


def _restore_scales(layer: nn.Module, inputs: object) -> None:
    """On a CPU, DoRA replaces an int8 weight by a copy without its scales, which the layer would then take over."""
    if layer.weight.CB is not None and layer.weight.SCB is None:
        layer.weight.SCB = layer.state.SCB
