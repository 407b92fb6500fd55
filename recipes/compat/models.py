"""Facts about models and sharded tensors that transformers, FSDP and DeepSpeed keep under private names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from recipes.core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor, nn

# Values in a config's `layer_types`.
_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention"}
_HYBRID_LAYER_TYPES = {"linear_attention", "conv", "hybrid", "mlp", "moe"}


def unsharded() -> AbstractContextManager[None]:
    """Return a context in which new models are not sharded.

    Under ZeRO-3, transformers would shard any model as it is made, even one without weights.
    """
    from transformers.modeling_utils import set_zero3_state

    return set_zero3_state()


@contextmanager
def outside_deepspeed() -> Iterator[None]:
    """Hide the DeepSpeed config from transformers inside this block.

    That lets a second model be loaded whole, on a device of our choice, which transformers refuses under ZeRO-3.
    """
    from transformers.integrations import deepspeed

    config = None
    if deepspeed._hf_deepspeed_config_weak_ref:
        config = deepspeed._hf_deepspeed_config_weak_ref()
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        if config:
            deepspeed.set_hf_deepspeed_config(config)


def causal_model(model: Any) -> Any:
    """Return the transformers model inside a PEFT model, or the model itself if PEFT has not wrapped it."""
    if hasattr(model, "get_base_model"):
        return model.get_base_model()
    return model


def layer_classes(model: nn.Module) -> tuple[str, ...]:
    """Return the class names of the model's layers that must not be split over devices."""
    return tuple(model._no_split_modules or ())


def repeated_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the decoder layers by name, in order. They are the units that are sharded or placed whole."""
    classes = layer_classes(model)
    layers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if type(module).__name__ not in classes:
            continue
        is_inside_a_layer = any(name.startswith(f"{outer}.") for outer in layers)
        if not is_inside_a_layer:
            layers[name] = module
    if not layers:
        raise UserError(f"a {model.config.model_type} model does not say what its layers are. Use parallel=ddp.")
    return layers


def stored_quantization(config: Any) -> dict[str, Any]:
    """Return how a model's files are quantized, from its config before loading. The result is empty if they are not."""
    stored = getattr(config, "quantization_config", None)
    return stored if isinstance(stored, dict) else {}


def quantizable_layers(model: nn.Module, spared: Iterable[str] = ()) -> Iterator[tuple[str, nn.Module]]:
    """Yield the name and module of each linear layer that `from_pretrained` would quantize, except the `spared`."""
    from torch import nn
    from transformers.pytorch_utils import Conv1D
    from transformers.quantizers.base import get_keys_to_not_convert
    from transformers.quantizers.quantizers_utils import should_convert_module

    kept = [*get_keys_to_not_convert(model), *(model._keep_in_fp32_modules or ()), *spared]
    for name, layer in list(model.named_modules()):
        if type(layer) in (nn.Linear, Conv1D) and should_convert_module(name, kept):
            yield name, layer


def uses_attention_interface(model: nn.Module) -> bool:
    """Return whether the model attends through transformers' attention interface."""
    return model._supports_attention_backend or model._can_set_attn_implementation()


def has_sinks(model: nn.Module) -> bool:
    """Return whether the model has attention sinks: learned scores that take attention away from the tokens."""
    return any(getattr(module, "sinks", None) is not None for module in model.modules())


def has_plain_attention(model: nn.Module) -> bool:
    """Return whether the model's attention can be replaced with another implementation.

    A model that cannot use flash attention may have rules that only its mask holds, so it does not count.
    """
    if not uses_attention_interface(model):
        return False
    # Ask the decoder first. A vision wrapper may have such rules for images, which its decoder never meets here.
    return getattr(model.get_decoder(), "_supports_flash_attn", model._supports_flash_attn)


def why_no_attention_by_row(model: nn.Module, *, has_mixers: bool) -> str | None:
    """Return why the fast path cannot attend row by row in this model, or None if it can.

    `has_mixers` says that the model has recurrent or convolutional layers in which the fast path keeps rows apart.
    """
    config = model.config.get_text_config()
    if not has_plain_attention(model):
        return f"a {config.model_type} model has attention of its own"

    unsupported = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYER_TYPES
    if has_mixers:
        unsupported -= _HYBRID_LAYER_TYPES
    if unsupported:
        return f"a {config.model_type} model has {min(unsupported)} layers"
    return None


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a tensor under FSDP or ZeRO-3, or the tensor itself if it is not sharded."""
    return getattr(tensor, "_local_tensor", getattr(tensor, "ds_tensor", tensor))


def wrap_forward(module: Any, function: Callable[..., Any], *settings: Any) -> None:
    """Make the module call `function(original, *settings, *inputs)`, where `original` is its forward so far."""
    name = "forward"
    if hasattr(module, "_old_forward"):  # in a split model, accelerate's `forward` moves the inputs and then calls this
        name = "_old_forward"
    setattr(module, name, functools.partial(function, getattr(module, name), *settings))


def takes_standard_cache(model: Any) -> bool:
    """Return whether `generate` gives the model transformers' `DynamicCache`. A few families make their own."""
    return model._supports_default_dynamic_cache()
