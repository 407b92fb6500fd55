"""What transformers knows of a model, and the sharding libraries of a tensor, but they do not say in public."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from recipes.core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor, nn

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_OF_HYBRIDS = {"linear_attention", "conv", "hybrid", "mlp", "moe"}


def unsharded() -> AbstractContextManager[None]:
    """Under ZeRO-3, transformers would shard any model as it is made, even one without weights."""
    from transformers.modeling_utils import set_zero3_state

    return set_zero3_state()


@contextmanager
def outside_deepspeed() -> Iterator[None]:
    """For loading a second model whole, on a device of our choice, which under ZeRO-3 transformers refuses."""
    from transformers.integrations import deepspeed

    config = deepspeed._hf_deepspeed_config_weak_ref and deepspeed._hf_deepspeed_config_weak_ref()
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        if config:
            deepspeed.set_hf_deepspeed_config(config)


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


def stored_quantization(config: Any) -> dict[str, Any]:
    """How the files of a model that has not been loaded are quantized, if they are."""
    stored = getattr(config, "quantization_config", None)
    return stored if isinstance(stored, dict) else {}


def quantizable_layers(model: nn.Module, spared: Iterable[str] = ()) -> Iterator[tuple[str, nn.Module]]:
    """Those that `from_pretrained` would quantize."""
    from torch import nn
    from transformers.pytorch_utils import Conv1D
    from transformers.quantizers.base import get_keys_to_not_convert
    from transformers.quantizers.quantizers_utils import should_convert_module

    kept = [*get_keys_to_not_convert(model), *(model._keep_in_fp32_modules or ()), *spared]
    for name, layer in list(model.named_modules()):
        if type(layer) in (nn.Linear, Conv1D) and should_convert_module(name, kept):
            yield name, layer


def takes_attention(model: nn.Module) -> bool:
    """Whether it calls transformers' attention interface."""
    return model._supports_attention_backend or model._can_set_attn_implementation()


def has_sinks(model: nn.Module) -> bool:
    return any(getattr(module, "sinks", None) is not None for module in model.modules())


def has_plain_attention(model: nn.Module) -> bool:
    """Whether it can be given another. A model that cannot use flash attention may have rules in its mask alone."""
    # A wrapper may have them for images, which its decoder never meets here.
    return takes_attention(model) and getattr(model.get_decoder(), "_supports_flash_attn", model._supports_flash_attn)


def why_no_attention_by_row(model: nn.Module, *, has_mixers: bool) -> str | None:
    config = model.config.get_text_config()
    if not has_plain_attention(model):
        return f"a {config.model_type} model has attention of its own"
    others = {*(getattr(config, "layer_types", None) or ())} - _PLAIN_LAYERS - (_OF_HYBRIDS if has_mixers else set())
    return f"a {config.model_type} model has {min(others)} layers" if others else None


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of it, under FSDP or ZeRO-3."""
    return getattr(tensor, "_local_tensor", getattr(tensor, "ds_tensor", tensor))


def wrap_forward(module: Any, function: Callable[..., Any], *settings: Any) -> None:
    """From now on the module calls `function(usual, *settings, *inputs)`, where `usual` is what it called before."""
    name = "_old_forward" if hasattr(module, "_old_forward") else "forward"  # a split model first moves the inputs
    setattr(module, name, functools.partial(function, getattr(module, name), *settings))
