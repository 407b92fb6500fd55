"""Functions that must be replaced for a while, and are module globals for which the libraries have no setting."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

from trl.trainer import utils

_HEAD, _ROTARY = "_ChunkedLogProbFunction", "apply_rotary_pos_emb"
_RENAME, _OF_PEFT = "convert_peft_adapter_state_dict_for_transformers", "base_model.model."
TRLS_HEAD: Any = getattr(utils, _HEAD, None)  # the autograd function of its fused head


def replacing_head(apply: Callable[..., Any]) -> AbstractContextManager[None]:
    return _replaced(utils, _HEAD, SimpleNamespace(apply=apply))


def rotary_of(attention: object) -> Callable[..., Any] | None:
    """Each family's module has one of its own."""
    return getattr(sys.modules[type(attention).__module__], _ROTARY, None)


def replacing_rotary(attention: object, rotary: Callable[..., Any]) -> AbstractContextManager[None]:
    return _replaced(sys.modules[type(attention).__module__], _ROTARY, rotary)


def keeping_targets() -> AbstractContextManager[None]:
    """For a second adapter, PEFT would take a mixture's adapted dense layers for experts, and leave them out."""
    from peft.utils import transformers_weight_conversion

    return _replaced(transformers_weight_conversion, "convert_peft_config_for_transformers", lambda *_, **__: None)


@contextmanager
def keeping_adapter_names() -> Iterator[None]:
    """PEFT renames an adapter's tensors as those of an old checkpoint, even where that spoils names that fit."""
    from peft.utils import transformers_weight_conversion

    usual = getattr(transformers_weight_conversion, _RENAME)

    def unless_they_fit(model: Any, adapter_state_dict: dict[str, Any], **named: Any) -> dict[str, Any]:
        layers = {name.removeprefix(_OF_PEFT) for name, _ in model.named_modules()}
        wanted = {key.removeprefix(_OF_PEFT).partition(".lora_")[0] for key in adapter_state_dict if ".lora_" in key}
        if wanted and wanted <= layers:
            return adapter_state_dict
        return usual(model=model, adapter_state_dict=adapter_state_dict, **named)

    with _replaced(transformers_weight_conversion, _RENAME, unless_they_fit):
        yield


@contextmanager
def _replaced(module: object, name: str, value: object) -> Iterator[None]:
    """Only for the length of a call, so that no other model in the process meets it."""
    usual = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, usual)
