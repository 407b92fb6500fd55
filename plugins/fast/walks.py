"""Quicker walks through a model's modules, with the same results as torch's.

In every step the trainer calls `train`, and `parameters` twice, while a GPU has nothing to do. torch builds each
module's name and sets each flag through `__setattr__`, which is over a tenth of the host's time in a small step.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from torch import nn


def quicken_walks(model: nn.Module) -> None:
    """Replace this model's `train` and `parameters` methods with quicker ones that do the same."""
    model.train = functools.partial(_train, model)
    model.parameters = functools.partial(_parameters, model)


def _train(model: nn.Module, mode: bool = True) -> nn.Module:
    """Do what `model.train(mode)` does, but set no flag if every module is in that mode already."""
    if all(module.training == mode for module in _modules(model)):
        return model
    return type(model).train(model, mode)


def _parameters(model: nn.Module, recurse: bool = True) -> Iterator[nn.Parameter]:
    """Return what `model.parameters(recurse)` does: each parameter once, in torch's order."""
    modules = _modules(model) if recurse else [model]
    by_identity = {}
    for module in modules:
        for parameter in module._parameters.values():
            if parameter is not None:
                by_identity[id(parameter)] = parameter
    return iter(by_identity.values())


def _modules(model: nn.Module) -> list[nn.Module]:
    """Return the model and all modules in it, depth first. A module that is in two places comes twice."""
    found = []
    to_visit = [model]
    while to_visit:
        module = to_visit.pop()
        if module is not None:
            found.append(module)
            to_visit.extend(reversed(module._modules.values()))
    return found
