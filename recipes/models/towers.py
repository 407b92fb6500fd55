"""A language model inside a wrapper that also takes images or sound. Text never reaches the other towers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from recipes.compat.models import causal_model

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


def vision_towers_of(model: Any) -> list[str]:
    """The tower that reads images, and its projector."""
    return [name for name in towers_of(model) if "audio" not in name]


def detach_towers(model: Any, vision: str = "dropped") -> None:
    """They stay as attributes, so no adapter, optimizer, layout or checkpoint meets them, and no rank waits for one.

    They lose their weights, unless `vision` keeps those that read images. It is `BaseModel.vision`.
    """
    kept = vision_towers_of(model) if vision != "dropped" else []
    model.vision_towers = {path: model.get_submodule(path) for path in kept}
    model.detached_towers = [path for path in towers_of(model) if not (vision == "attached" and path in kept)]
    for path in model.detached_towers:
        owner, _, name = path.rpartition(".")
        tower, parent = model.get_submodule(path).requires_grad_(False), model.get_submodule(owner)
        delattr(parent, name)
        vars(parent)[name] = tower
        for weight in tower.parameters() if path not in kept else ():
            weight.data = weight.data.new_empty(0)


def frozen_towers(model: Any) -> list[nn.Module]:
    """Those that have their weights, but are no part of the model."""
    return [tower for path, tower in getattr(model, "vision_towers", {}).items() if path in model.detached_towers]


def attached_towers(model: Any) -> list[str]:
    return [path for path in getattr(model, "vision_towers", ()) if path not in model.detached_towers]


def text_modules(model: Any) -> list[nn.Module]:
    """All but those of the towers."""
    towers = attached_towers(model)
    return [module for name, module in causal_model(model).named_modules() if not is_inside(f"{name}.", towers)]


def attends_both_ways(model: Any, *, types_tokens: bool) -> bool:
    """A model that is told which tokens are an image's needs that for their positions, or else for its mask."""
    return types_tokens and not hasattr(causal_model(model).base_model, "get_rope_index")


def is_inside(name: str, modules: list[str]) -> bool:
    return name.startswith(tuple(f"{module}." for module in modules))
