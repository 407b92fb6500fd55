"""Stores the frozen weights in fewer bits. `nf4.py` and `int8.py` each describe one way."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from plugins.precision import compute_dtype
from plugins.quantization.int8 import INT8
from plugins.quantization.nf4 import NF4
from recipes.core.config import Config
from recipes.core.plugin import Plugin
from recipes.core.run import Run
from recipes.models.mixers import is_mamba

if TYPE_CHECKING:
    from torch import nn


class QuantizationPlugin(Plugin):
    """Provides NF4 and int8, and applies the quantizer that the plan chose, even if another plugin provides it."""

    provides = (NF4, INT8)

    def check(self, config: Config) -> Iterator[str]:
        """Yield an error if the weights are quantized and there is no adapter to train."""
        if config.quantization.name not in ("auto", "none") and not config.adapter.enabled:
            yield (
                f"quantization={config.quantization.name} freezes the weights, so adapter=none has nothing to train. "
                "Use adapter=lora, or quantization=none."
            )

    def model_arguments(self, run: Run) -> dict[str, Any]:
        """Return the arguments that make `from_pretrained` quantize the model."""
        double_quant = run.config.quantization.double_quant
        loads_on_host = run.plan.layout.loads_on == "host"
        return run.plan.quantizer.loading_arguments(compute_dtype(run), double_quant, defers=loads_on_host)

    def adapt_model(self, model: nn.Module, run: Run) -> nn.Module:
        """Make the loaded model's quantized layers fit for training."""
        quantizer = run.plan.quantizer
        quantizer.mend(model, under_dora=run.config.adapter.name == "dora")
        if quantizer.quantizes:
            for module in model.modules():
                if is_mamba(module):
                    module.register_forward_pre_hook(_avoid_fused_mamba_kernel)
        return model


def _avoid_fused_mamba_kernel(mixer: nn.Module, inputs: object) -> None:
    """Put a Mamba mixer in evaluation mode before each call, so that it calls each of its linear layers itself.

    In training mode it hands its output layer's weight to one fused kernel, which cannot unpack a quantized weight.
    """
    mixer.training = False
