"""Merges an adapter into the weights that are loaded, which spares each token about half of its launches."""

from __future__ import annotations

import torch
from peft import PeftModel
from peft.tuners.lora import Linear

from recipes.models.storage import update_after_rounding
from recipes.terminal.console import aside

_LEAST_SHARE_KEPT = 0.99  # of a layer's update, once the merged weight is rounded


def merge_where_it_survives(model: PeftModel) -> None:
    """Replace each LoRA layer by its base layer with the update added, unless rounding would lose that update.

    Quantized layers, the embeddings and the head keep their adapter. The model cannot be its own base afterwards.
    """
    head = model.get_output_embeddings()  # whose weight the embeddings may share
    layers = {name: layer for name, layer in model.named_modules() if layer is not head and _can_merge(layer)}
    left_apart = 0
    for name, layer in layers.items():
        with torch.no_grad():
            is_merged = _try_merging(layer)
        if is_merged:
            model.set_submodule(name, layer.get_base_layer())
        else:
            left_apart += 1
    if left_apart:
        aside(
            f"note: {left_apart} of {len(layers)} layers keep their adapter apart, which is slower, since merging it "
            "in 16 bits would lose a part of what it learnt"
        )


def _can_merge(layer: torch.nn.Module) -> bool:
    """Whether it is LoRA or DoRA, with no bias of its own, over an unquantized linear layer."""
    if type(layer) is not Linear or any(layer.lora_bias.values()):
        return False
    return all(layer.use_dora[name] for name in layer.lora_variant)


def _try_merging(layer: Linear) -> bool:
    """Merge in fp32, and keep the result if enough of the update survives its rounding. Return whether it did."""
    weight = layer.get_base_layer().weight
    stored = weight.data
    weight.data = stored.to(torch.float32, copy=True)
    layer.merge()
    exact, weight.data = weight.data, stored
    layer.merged_adapters.clear()
    kept, made = update_after_rounding(stored.float(), exact, stored.dtype)
    if kept < _LEAST_SHARE_KEPT * made:
        return False
    weight.data = exact.to(stored.dtype)
    return True
