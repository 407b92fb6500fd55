"""Stores the frozen weights in fewer bits. Each file describes one way."""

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
    """Applies the plan's quantizer, whichever plugin provides that."""

    provides = (NF4, INT8)

    def check(self, config: Config) -> Iterator[str]:
        if config.quantization.name not in ("auto", "none") and not config.adapter.enabled:
            yield (
                f"quantization={config.quantization.name} freezes the weights, so adapter=none has nothing to train. "
                "Use adapter=lora, or quantization=none."
            )

    def model_arguments(self, run: Run) -> dict[str, Any]:
        double_quant, defers = run.config.quantization.double_quant, run.plan.layout.loads_on == "host"
        return run.plan.quantizer.loading_arguments(compute_dtype(run), double_quant, defers=defers)

    def adapt_model(self, model: nn.Module, run: Run) -> nn.Module:
        run.plan.quantizer.mend(model, under_dora=run.config.adapter.name == "dora")
        for mixer in filter(is_mamba, model.modules()) if run.plan.quantizer.quantizes else ():
            mixer.register_forward_pre_hook(_call_every_layer)
        return model


def _call_every_layer(mixer: nn.Module, inputs: object) -> None:
    """In training, Mamba hands its output's weight to one fused kernel, which cannot unpack it."""
    mixer.training = False
