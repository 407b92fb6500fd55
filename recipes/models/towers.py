"""The towers of a multimodal model: the modules beside its language model that read images or sound.

Text never reaches a tower. So after loading, a tower is "dropped" (detached from the model, and emptied), "frozen"
(detached, but with its weights) or "attached" (a part of the model, and trained with it). A frozen tower is no
submodule, so that no layout makes a rank without an image wait for it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from recipes.compat.models import causal_model

if TYPE_CHECKING:
    from torch import nn


def decoder_of(model: Any) -> nn.Module:
    """Return the model's text decoder, without the output head."""
    decoder = model.get_decoder()
    if hasattr(decoder, "lm_head"):  # Llama 4 gives a whole language model as its decoder
        return getattr(decoder, "model", decoder)
    return decoder


def towers_of(model: Any) -> list[str]:
    """Return the names of the model's towers: its modules with weights beside the decoder, the embeddings and the head.

    After `detach_towers`, return the names of the towers that were detached.
    """
    if hasattr(model, "detached_towers"):
        return model.detached_towers
    if model.config.get_text_config() is model.config:
        return []

    text_parts = {decoder_of(model), model.get_input_embeddings(), model.get_output_embeddings()}
    # A module with a `vocab_offset` embeds some of the token ids, so text needs it too.
    text_parts |= {module for module in model.modules() if hasattr(module, "vocab_offset")}
    if model in text_parts:
        return []
    return list(_modules_beside(text_parts, model, prefix=""))


def _modules_beside(text_parts: set[nn.Module], parent: nn.Module, prefix: str) -> Iterator[str]:
    """Yield the names of the outermost modules under `parent` that have weights and contain none of `text_parts`."""
    for name, child in parent.named_children():
        if child in text_parts:
            continue
        if not text_parts.isdisjoint(child.modules()):
            yield from _modules_beside(text_parts, child, f"{prefix}{name}.")
        elif next(child.parameters(), None) is not None:
            yield prefix + name


def vision_towers_of(model: Any) -> list[str]:
    """Return the names of the tower that reads images, and of its projector."""
    return [name for name in towers_of(model) if "audio" not in name]


def detach_towers(model: Any, vision: str = "dropped") -> None:
    """Take the towers out of the model's submodules, and free their weights. They stay as plain attributes.

    Then no adapter, optimizer, parallel layout or checkpoint meets a tower, and no rank waits for one.
    `vision` is `BaseModel.vision`: "frozen" keeps the vision towers' weights, and "attached" leaves those towers alone.
    """
    kept = []
    if vision != "dropped":
        kept = vision_towers_of(model)
    model.vision_towers = {path: model.get_submodule(path) for path in kept}

    detached = list(towers_of(model))
    if vision == "attached":
        detached = [path for path in detached if path not in kept]
    model.detached_towers = detached

    for path in detached:
        parent_path, _, name = path.rpartition(".")
        tower = model.get_submodule(path).requires_grad_(False)
        parent = model.get_submodule(parent_path)
        delattr(parent, name)
        vars(parent)[name] = tower  # `setattr` would register the tower as a submodule again
        if path not in kept:
            for weight in tower.parameters():
                weight.data = weight.data.new_empty(0)


def frozen_towers(model: Any) -> list[nn.Module]:
    """Return the vision towers that have their weights, but are detached from the model."""
    return [tower for path, tower in getattr(model, "vision_towers", {}).items() if path in model.detached_towers]


def attached_towers(model: Any) -> list[str]:
    """Return the names of the vision towers that are still a part of the model, and so are trained with it."""
    return [path for path in getattr(model, "vision_towers", ()) if path not in model.detached_towers]


def text_modules(model: Any) -> list[nn.Module]:
    """Return all of the model's modules, except the attached towers and the modules inside them."""
    towers = attached_towers(model)
    return [module for name, module in causal_model(model).named_modules() if not is_inside(f"{name}.", towers)]


def attends_both_ways(model: Any, *, types_tokens: bool) -> bool:
    """Return whether the tokens of an image attend to each other in both directions, and not only causally.

    `types_tokens` says that the model is told which tokens are an image's. It needs that either for their positions, if
    it has `get_rope_index`, or else for such an attention mask.
    """
    return types_tokens and not hasattr(causal_model(model).base_model, "get_rope_index")


def is_inside(name: str, modules: list[str]) -> bool:
    """Return whether a dotted name is under any of `modules`. Add a dot to `name` to match those modules themselves."""
    return name.startswith(tuple(f"{module}." for module in modules))
