"""Stores the frozen weights in 4 or 8 bits, through bitsandbytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from plugins.precision import compute_dtype
from recipes.core.config import Config
from recipes.core.models.storage import Storage, mend_quantized_layers, quantizable_layers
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
        if run.plan.parallel.value == "fsdp":
            return {}
        storage = Storage(run.plan.precision.value, run.plan.quantization.value, run.config.quantization.double_quant)
        return storage.loading_arguments()

    def adapt_model(self, model: nn.Module, run: Run) -> nn.Module:
        if run.plan.quantization.value == "nf4" and run.plan.parallel.value == "fsdp":
            _quantize_on_first_move(model, run)
        mend_quantized_layers(model, under_dora=run.config.adapter.name == "dora")
        return model


def _quantize_on_first_move(model: nn.Module, run: Run) -> None:
    """Swap in the 4-bit layers that `from_pretrained` would, but leave their weights in the mapped files for now."""
    import torch
    from bitsandbytes.nn import Linear4bit, Params4bit
    from transformers.pytorch_utils import Conv1D

    dtype = compute_dtype(run)
    # FSDP shards only floating-point tensors, so the packed bits are stored as such. Some then spell a NaN, which
    # CUDA's `_foreach_copy_` rewrites if it is of 16 bits, since it copies those through fp32.
    nf4 = {
        "quant_type": "nf4",
        "quant_storage": torch.float32,
        "compress_statistics": run.config.quantization.double_quant,
    }
    for name, layer in quantizable_layers(model):
        weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
        packed = Linear4bit(weight.shape[1], weight.shape[0], False, dtype, device="meta", **nf4)
        packed.weight, packed.bias = Params4bit(weight, requires_grad=False, module=packed, **nf4), layer.bias
        model.set_submodule(name, packed)
    model.is_loaded_in_4bit = True
