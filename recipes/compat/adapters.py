"""What PEFT's adapters cannot do through its own functions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import gather_params_ctx
from peft.utils.other import AuxiliaryTrainingWrapper, TrainableTokensWrapper


def expose_head_bias(model: Any) -> None:
    """TRL reads the head's weight and bias, and the wrapper that trains added tokens hands on only the first."""
    if type(head := model.get_output_embeddings()) is TrainableTokensWrapper:
        head.__class__ = _TokensWithBias


class _TokensWithBias(TrainableTokensWrapper):
    @property
    def bias(self) -> Any:
        return self.original_module.bias


@contextmanager
def loading_into_shards(model: Any) -> Iterator[None]:
    """Let PEFT load the base model's weights that it stores with some adapters, such as one on the embeddings.

    Under ZeRO-3 those weights are sharded already, and PEFT would take them for weights of another shape.
    """

    def load_sharded_weights(model: Any, stored: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, weight in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
            if name in stored and stored[name].shape == getattr(weight, "ds_shape", None):
                with gather_params_ctx(weight):
                    weight.data.copy_(stored.pop(name))

    with model.register_load_state_dict_pre_hook(load_sharded_weights):
        yield


class ReferenceSwitch:
    """Turns a model with an adapter into its reference and back.

    PEFT's `disable_adapter` and `set_adapter` visit every module several times, while the GPU has nothing to do.

    Most of that is to set `requires_grad`, which scoring does not need. This sets only the flags that are read.
    """

    def __init__(self, model: Any) -> None:
        # An earlier run's adapter has a frozen copy, named by TRL.
        flag = {"_active_adapter": ["ref"]} if "ref" in model.peft_config else {"_disable_adapters": True}
        self._changes = [(module, "training", False) for module in model.modules()]
        for module in model.modules():
            if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
                self._changes += [(module, *item) for item in flag.items()]

    @contextmanager
    def turned(self) -> Iterator[None]:
        usual = [(module, name, getattr(module, name)) for module, name, _ in self._changes]
        try:
            _set(self._changes)
            yield
        finally:
            _set(usual)


def _set(changes: list[tuple[Any, str, Any]]) -> None:
    for module, name, value in changes:
        vars(module)[name] = value  # a module's own `__setattr__` takes ten times as long


def leave_routers(lora: Any, model: Any) -> None:
    """Where a router was once a linear layer, PEFT's `all-linear` takes its weight, whatever modules are excluded."""
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    convert_peft_config_for_transformers(lora, model, None)
    if isinstance(lora.target_parameters, set):
        lora.target_parameters.discard("gate.weight")
