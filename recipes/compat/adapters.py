"""Operations on adapters that PEFT's public functions do not offer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import gather_params_ctx
from peft.utils.other import AuxiliaryTrainingWrapper, TrainableTokensWrapper


def expose_head_bias(model: Any) -> None:
    """Give the model's head a `bias` attribute if PEFT has wrapped the head to train added tokens.

    TRL reads the head's weight and bias, and PEFT's wrapper passes on only the weight.
    """
    head = model.get_output_embeddings()
    if type(head) is TrainableTokensWrapper:
        head.__class__ = _TokensWithBias


class _TokensWithBias(TrainableTokensWrapper):
    """PEFT's wrapper for trainable tokens, which also passes on the bias of the layer that it wraps."""

    @property
    def bias(self) -> Any:
        return self.original_module.bias


@contextmanager
def loading_into_shards(model: Any) -> Iterator[None]:
    """Let PEFT load the base model's weights that it stores with some adapters, such as one on the embeddings.

    Under ZeRO-3 those weights are sharded already, and PEFT would take them for weights of another shape.
    """

    def load_sharded_weights(model: Any, stored: dict[str, Any], prefix: str, *_: Any) -> None:
        """Copy each stored tensor that belongs to a sharded weight into that weight, and take it out of `stored`."""
        for name, weight in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
            if name in stored and stored[name].shape == getattr(weight, "ds_shape", None):
                with gather_params_ctx(weight):
                    weight.data.copy_(stored.pop(name))

    with model.register_load_state_dict_pre_hook(load_sharded_weights):
        yield


class _Setting(NamedTuple):
    """A value for one attribute of one module."""

    module: Any
    name: str
    value: Any


class ReferenceSwitch:
    """Turns a model with an adapter into its reference model and back.

    PEFT's `disable_adapter` and `set_adapter` visit every module several times, while the GPU has nothing to do. Most
    of that is to set `requires_grad`, which scoring does not need. This class sets only the flags that are read.
    """

    def __init__(self, model: Any) -> None:
        """Collect the flags that put the model in evaluation mode and switch its adapter to the reference."""
        self._as_reference = [_Setting(module, "training", False) for module in model.modules()]
        # If the run goes on from an earlier run's adapter, TRL keeps a frozen copy of that adapter under this name.
        has_frozen_copy = "ref" in model.peft_config
        for module in model.modules():
            if not isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
                continue
            if has_frozen_copy:
                self._as_reference.append(_Setting(module, "_active_adapter", ["ref"]))
            else:
                self._as_reference.append(_Setting(module, "_disable_adapters", True))

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Make the model compute as the reference model inside this block, and restore its flags afterwards."""
        before = [(module, name, getattr(module, name)) for module, name, _ in self._as_reference]
        try:
            _set_attributes(self._as_reference)
            yield
        finally:
            _set_attributes(before)


def _set_attributes(settings: Iterable[tuple[Any, str, Any]]) -> None:
    """Set each module's attribute to the value, directly: a module's own `__setattr__` takes ten times as long."""
    for module, name, value in settings:
        vars(module)[name] = value


def exclude_routers(lora: Any, model: Any) -> None:
    """Take a mixture's routers out of the targets of a `LoraConfig`.

    Where a router was once a linear layer, PEFT's `all-linear` targets its weight, whatever modules are excluded.
    """
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    convert_peft_config_for_transformers(lora, model, None)
    if isinstance(lora.target_parameters, set):
        lora.target_parameters.discard("gate.weight")
