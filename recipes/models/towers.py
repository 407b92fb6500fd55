"""A language model inside a wrapper that also takes images or sound. Text never reaches the wrapper's other towers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


def decoder_of(model: Any) -> nn.Module:
    """Llama 4 names a whole language model as its decoder."""
    decoder = model.get_decoder()
    return getattr(decoder, "model", decoder) if hasattr(decoder, "lm_head") else decoder


def towers_of(model: Any) -> list[str]:
    """The names of the modules with weights beside the decoder, its embeddings and its head; also once detached."""
    if hasattr(model, "detached_towers"):
        return model.detached_towers
    if model.config.get_text_config() is model.config:
        return []
    of_text = {decoder_of(model), model.get_input_embeddings(), model.get_output_embeddings()}
    of_text |= {module for module in model.modules() if hasattr(module, "vocab_offset")}  # it embeds some token ids

    def beside(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            if of_text.isdisjoint(child.modules()):
                yield from [prefix + name] * any(True for _ in child.parameters())
            elif child not in of_text:
                yield from beside(child, f"{prefix}{name}.")

    return [] if model in of_text else list(beside(model, ""))


def detach_towers(model: Any) -> None:
    """They stay as attributes without weights, so no adapter, optimizer, layout or checkpoint meets them."""
    model.detached_towers = towers_of(model)
    for path in model.detached_towers:
        owner, _, name = path.rpartition(".")
        tower, parent = model.get_submodule(path), model.get_submodule(owner)
        delattr(parent, name)
        vars(parent)[name] = tower
        for weight in tower.parameters():
            weight.data = weight.data.new_empty(0)


def is_inside(name: str, modules: list[str]) -> bool:
    return name.startswith(tuple(f"{module}." for module in modules))
