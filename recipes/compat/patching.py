"""Attributes and module globals that must be replaced for a while, since the libraries have no setting for them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from trl.trainer import utils

from recipes.compat.models import causal_model

_HEAD = "_ChunkedLogProbFunction"
_ROTARY = "apply_rotary_pos_emb"
_RENAME = "convert_peft_adapter_state_dict_for_transformers"
_PEFT_PREFIX = "base_model.model."
TRLS_HEAD: Any = getattr(utils, _HEAD, None)  # the autograd function of TRL's fused head


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an object or a module another value for one attribute, until the block ends."""
    was_own = name in vars(owner)
    usual = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, usual)
        else:  # the class has the usual value, as it has a method
            delattr(owner, name)


def replacing_head(apply: Callable[..., Any]) -> AbstractContextManager[None]:
    """Have TRL's fused head call `apply` in place of its own autograd function."""
    return replaced(utils, _HEAD, SimpleNamespace(apply=apply))


def rotary_of(attention: object) -> Callable[..., Any] | None:
    """Return the function that applies rotary embeddings for this attention layer. Each family's module has its own."""
    return getattr(sys.modules[type(attention).__module__], _ROTARY, None)


def replacing_rotary(attention: object, rotary: Callable[..., Any]) -> AbstractContextManager[None]:
    """Have the attention layers of this one's family apply rotary embeddings with `rotary`."""
    return replaced(sys.modules[type(attention).__module__], _ROTARY, rotary)


@contextmanager
def replacing_generation_config(model: Any, config: Any) -> Iterator[None]:
    """Have a model generate by this config alone. Its own would fill in whatever a call leaves unset."""
    with ExitStack() as stack:
        for owner in (causal_model(model), model):
            if "generation_config" in vars(owner):
                stack.enter_context(replaced(owner, "generation_config", config))
        yield


def pad_rows_again(collator: Any) -> None:
    """Have TRL's collator pad its rows from now on, if it was made to join them."""
    if getattr(collator, "padding_free", False):
        collator.padding_free = False


def keeping_targets() -> AbstractContextManager[None]:
    """Keep PEFT from rewriting the target modules of a second adapter.

    It would take the adapted dense layers of a mixture of experts for experts, and leave them out.
    """
    from peft.utils import transformers_weight_conversion

    return replaced(transformers_weight_conversion, "convert_peft_config_for_transformers", lambda *_, **__: None)


@contextmanager
def keeping_adapter_names() -> Iterator[None]:
    """Keep PEFT from renaming an adapter's tensors as those of an old checkpoint where their names fit the model."""
    from peft.utils import transformers_weight_conversion

    rename = getattr(transformers_weight_conversion, _RENAME)

    def rename_unless_they_fit(model: Any, adapter_state_dict: dict[str, Any], **named: Any) -> dict[str, Any]:
        """Return the tensors unchanged if the model has every layer that they adapt, and else as PEFT renames them."""
        layers = {name.removeprefix(_PEFT_PREFIX) for name, _ in model.named_modules()}
        lora_keys = [key for key in adapter_state_dict if ".lora_" in key]
        adapted = {key.removeprefix(_PEFT_PREFIX).partition(".lora_")[0] for key in lora_keys}
        if adapted and adapted <= layers:
            return adapter_state_dict
        return rename(model=model, adapter_state_dict=adapter_state_dict, **named)

    with replaced(transformers_weight_conversion, _RENAME, rename_unless_they_fit):
        yield
