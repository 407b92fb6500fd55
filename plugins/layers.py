"""The layers of a model, as the units that are sharded or placed whole."""

from __future__ import annotations

from typing import TYPE_CHECKING

from recipes.core.errors import UserError

if TYPE_CHECKING:
    from torch import nn


def repeated_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The decoder layers by name, in order."""
    classes = model._no_split_modules or ()
    layers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if type(module).__name__ in classes and not any(name.startswith(f"{outer}.") for outer in layers):
            layers[name] = module
    if not layers:
        raise UserError(f"a {model.config.model_type} model does not say what its layers are. Use parallel=ddp.")
    return layers
