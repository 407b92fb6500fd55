"""Turns a model with an adapter into DPO's reference and back, without walking over its modules each time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper


class ReferenceSwitch:
    """PEFT's `disable_adapter` and `set_adapter` visit every module several times, while the GPU has nothing to do.

    Most of that is to set `requires_grad`, which a pass without gradients can do without. This sets only the flags
    that a forward pass reads.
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
