"""Saving and loading under a sharded layout, in the same files as under any other."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from torch.distributed.tensor import DTensor

from recipes.core.errors import RunError
from recipes.core.layout import Shards


class Unsharded:
    """The `Shards` of a model whose parameters are whole on this rank."""

    def gather(self, parameter: torch.nn.Parameter) -> torch.Tensor:
        return parameter

    def assign(self, parameter: torch.nn.Parameter, whole: torch.Tensor) -> None:
        parameter.detach().copy_(whole)


def whole_weights(model: torch.nn.Module, shards: Shards, *, keep: bool) -> dict[str, torch.Tensor]:
    """What `save_pretrained` needs. One weight at a time is whole on a device, and only the writer keeps them."""
    gathered: dict[int, torch.Tensor | None] = {}  # by identity, so that tied weights stay tied
    weights = {}
    for name, tensor in _saved_tensors(model).items():
        if id(tensor) not in gathered:
            whole = shards.gather(tensor) if isinstance(tensor, torch.nn.Parameter) else tensor
            gathered[id(tensor)] = whole.detach().to("cpu", copy=True) if keep else None
        weights[name] = gathered[id(tensor)]
    return weights if keep else {}


def load_weights(model: torch.nn.Module, shards: Shards, folder: Path) -> None:
    tensors = _saved_tensors(model)
    if isinstance(model, PeftModel):  # PEFT's files have other names, which it tells by renaming numbered stand-ins
        numbers = {name: torch.tensor(number) for number, name in enumerate(tensors)}
        renamed, ours = get_peft_model_state_dict(model, numbers, save_embedding_layers=False), list(tensors.values())
        tensors = {name: ours[int(number)] for name, number in renamed.items()}
    missing = {id(tensor): name for name, tensor in tensors.items() if tensor.requires_grad}
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, framework="pt") as stored:
            for name in sorted(stored.keys()):
                if id(tensors.get(name)) in missing:
                    del missing[id(tensors[name])]
                    shards.assign(tensors[name], stored.get_tensor(name))
    if missing:
        raise RunError(f"{folder} has no weights named {next(iter(missing.values()))}. Add fresh=true to start anew.")


def whole_optimizer_state(optimizer: torch.optim.Optimizer, shards: Shards, *, keep: bool) -> dict[str, Any]:
    def whole(value: Any) -> Any:
        value = shards.gather(value) if isinstance(value, DTensor) else value
        return None if not keep else value.cpu() if torch.is_tensor(value) else value

    saved = optimizer.state_dict()
    state = {index: {name: whole(value) for name, value in entry.items()} for index, entry in saved["state"].items()}
    return {**saved, "state": state}


def load_optimizer_state(optimizer: torch.optim.Optimizer, shards: Shards, file: Path) -> None:
    saved = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, entry in saved["state"].items():
        for name, value in entry.items():
            if torch.is_tensor(value) and value.shape == parameters[index].shape:
                entry[name] = torch.zeros_like(parameters[index])
                shards.assign(entry[name], value)
    optimizer.load_state_dict(saved)


def _saved_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    if isinstance(model, PeftModel):
        return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return model.state_dict(keep_vars=True)
