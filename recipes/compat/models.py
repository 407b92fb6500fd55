"""What transformers knows of a model, and the sharding libraries of a tensor, but they do not say in public."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from recipes.core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor, nn


def causal_model(model: Any) -> Any:
    """The transformers model, inside PEFT's if there is one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def layer_classes(model: nn.Module) -> tuple[str, ...]:
    return tuple(model._no_split_modules or ())


def repeated_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The decoder layers by name, in order. They are the units that are sharded or placed whole."""
    classes = layer_classes(model)
    layers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if type(module).__name__ in classes and not any(name.startswith(f"{outer}.") for outer in layers):
            layers[name] = module
    if not layers:
        raise UserError(f"a {model.config.model_type} model does not say what its layers are. Use parallel=ddp.")
    return layers


def quantizable_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Those that `from_pretrained` would quantize."""
    from torch import nn
    from transformers.pytorch_utils import Conv1D
    from transformers.quantizers.base import get_keys_to_not_convert
    from transformers.quantizers.quantizers_utils import should_convert_module

    kept = [*get_keys_to_not_convert(model), *(model._keep_in_fp32_modules or ())]
    for name, layer in list(model.named_modules()):
        if type(layer) in (nn.Linear, Conv1D) and should_convert_module(name, kept):
            yield name, layer


def has_plain_attention(model: nn.Module) -> bool:
    """Whether it can be given another. A model that cannot use flash attention may have rules in its mask alone."""
    return model._supports_attention_backend and model._supports_flash_attn


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of it, under FSDP or ZeRO-3."""
    return getattr(tensor, "_local_tensor", getattr(tensor, "ds_tensor", tensor))
