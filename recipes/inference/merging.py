"""Merges an adapter into the weights that are loaded, which saves about half of the kernel launches per token."""

from __future__ import annotations

import torch
from peft import PeftModel
from peft.tuners.lora import Linear

from recipes.models.storage import update_after_rounding
from recipes.terminal.console import aside

_MIN_SHARE_KEPT = 0.99  # of a layer's update, once the merged weight is rounded


def merge_adapter_where_safe(model: PeftModel) -> None:
    """Replace each LoRA layer by its base layer with the update added, unless rounding would lose that update.

    Quantized layers, the embeddings and the head keep their adapter. Afterwards, disabling the adapter no longer
    gives the base model.
    """
    head = model.get_output_embeddings()  # the embeddings may share its weight
    layers = {name: layer for name, layer in model.named_modules() if layer is not head and _can_merge(layer)}
    unmerged = 0
    for name, layer in layers.items():
        with torch.no_grad():
            is_merged = _try_merging(layer)
        if is_merged:
            model.set_submodule(name, layer.get_base_layer())
        else:
            unmerged += 1

    if unmerged:
        aside(
            f"note: {unmerged} of {len(layers)} layers keep their adapter apart, which is slower, since merging it "
            "in 16 bits would lose a part of what it learnt"
        )


def _can_merge(layer: torch.nn.Module) -> bool:
    """Return whether the layer is LoRA or DoRA, with no bias of its own, over an unquantized linear layer."""
    if type(layer) is not Linear or any(layer.lora_bias.values()):
        return False
    return all(layer.use_dora[name] for name in layer.lora_variant)


def _try_merging(layer: Linear) -> bool:
    """Merge a layer's adapter into its weight, if enough of the update survives rounding. Return whether it was merged.

    The merge is computed in fp32 on a copy, so a layer that is not merged stays as it was.
    """
    weight = layer.get_base_layer().weight
    stored = weight.data
    weight.data = stored.to(torch.float32, copy=True)
    layer.merge()
    exact = weight.data
    weight.data = stored
    layer.merged_adapters.clear()

    kept, total = update_after_rounding(stored.float(), exact, stored.dtype)
    if kept < _MIN_SHARE_KEPT * total:
        return False
    weight.data = exact.to(stored.dtype)
    return True
