"""Saving and loading under a sharded layout, in the same files as under any other. All ranks call these together."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from torch.distributed.tensor import DTensor

from recipes.core.errors import RunError
from recipes.core.layout import Shards
from recipes.run_folder.folder import OPTIMIZER

_SCHEDULER = "scheduler.pt"


class Unsharded:
    """The `Shards` of a model whose parameters are whole on this rank."""

    def gather(self, parameter: torch.nn.Parameter) -> torch.Tensor:
        return parameter

    def assign(self, parameter: torch.nn.Parameter, whole: torch.Tensor) -> None:
        parameter.detach().copy_(whole)


def whole_weights(model: torch.nn.Module, shards: Shards, *, keep: bool) -> dict[str, torch.Tensor]:
    """Gather the weights that are saved, and return them on the host if this rank is to `keep` them.

    Only one weight at a time is whole on a device.
    """
    gathered: dict[int, torch.Tensor | None] = {}  # by identity, so that tied weights stay tied
    weights = {}
    for name, tensor in _saved_tensors(model).items():
        if id(tensor) not in gathered:
            whole = shards.gather(tensor) if isinstance(tensor, torch.nn.Parameter) else tensor
            gathered[id(tensor)] = whole.detach().to("cpu", copy=True) if keep else None
        if keep:
            weights[name] = gathered[id(tensor)]
    return weights


def load_weights(model: torch.nn.Module, shards: Shards, folder: Path) -> None:
    """Set this rank's part of each trained weight from a checkpoint, or raise `RunError` if that lacks one."""
    tensors = _tensors_by_stored_name(model)
    missing = {id(tensor): name for name, tensor in tensors.items() if tensor.requires_grad}
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, framework="pt") as stored:
            for name in sorted(stored.keys()):
                if name in tensors and id(tensors[name]) in missing:
                    del missing[id(tensors[name])]
                    shards.assign(tensors[name], stored.get_tensor(name))
    if missing:
        raise RunError(f"{folder} has no weights named {next(iter(missing.values()))}. Add fresh=true to start anew.")


def save_optimizer(
    optimizer: torch.optim.Optimizer, scheduler: Any, shards: Shards, checkpoint: Path, *, writes: bool
) -> None:
    """Gather the optimizer's state, and have the rank that `writes` put it and the scheduler's in a checkpoint."""
    saved = optimizer.state_dict()
    whole_state: dict[int, dict[str, Any]] = {}
    for index, of_parameter in saved["state"].items():
        whole_state[index] = {}
        for name, value in of_parameter.items():
            if isinstance(value, DTensor):
                value = shards.gather(value)
            if writes:
                whole_state[index][name] = value.cpu() if torch.is_tensor(value) else value

    if writes:
        torch.save({**saved, "state": whole_state}, checkpoint / OPTIMIZER)
        torch.save(scheduler.state_dict(), checkpoint / _SCHEDULER)


def load_optimizer(optimizer: torch.optim.Optimizer, scheduler: Any, shards: Shards, checkpoint: Path) -> None:
    """Load this rank's part of the optimizer's state, and the scheduler's, from a checkpoint."""
    if not (checkpoint / OPTIMIZER).exists():  # a finished run's last checkpoint, after which no step comes
        return
    saved = torch.load(checkpoint / OPTIMIZER, map_location="cpu", mmap=True, weights_only=True)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, of_parameter in saved["state"].items():
        for name, value in of_parameter.items():
            if torch.is_tensor(value) and value.shape == parameters[index].shape:
                of_parameter[name] = torch.zeros_like(parameters[index])
                shards.assign(of_parameter[name], value)
    optimizer.load_state_dict(saved)
    scheduler.load_state_dict(torch.load(checkpoint / _SCHEDULER, weights_only=True))


def _saved_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors that a checkpoint holds: an adapter's trained ones, or all of a model without one."""
    if isinstance(model, PeftModel):
        return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return model.state_dict(keep_vars=True)


def _tensors_by_stored_name(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors that a checkpoint holds, under the names that they have in its files."""
    tensors = _saved_tensors(model)
    if not isinstance(model, PeftModel):
        return tensors
    # PEFT's files have other names. It reveals them when it is asked to rename a number in each tensor's place.
    numbers = {name: torch.tensor(number) for number, name in enumerate(tensors)}
    renamed = get_peft_model_state_dict(model, numbers, save_embedding_layers=False)
    in_order = list(tensors.values())
    return {name: in_order[int(number)] for name, number in renamed.items()}
