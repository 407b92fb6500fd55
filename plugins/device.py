"""Loads the model straight onto the device of the rank that trains it."""

from __future__ import annotations

from typing import Any

from recipes.core.errors import UserError
from recipes.core.plugin import Plugin
from recipes.core.run import DeviceKind, Run
from recipes.terminal.console import command_line

# Apple's GPU builds and keeps a graph for each new shape. From torch 2.13 on, emptying its cache frees them.
_STEPS_BETWEEN_CLEARING_GRAPHS = 4


class DevicePlugin(Plugin):
    def trainer_arguments(self, run: Run) -> dict[str, Any]:
        """Have the trainer use the planned kind of device, and refuse a GPU on which CUDA does not start."""
        import torch

        kind = run.plan.placement.kind
        if kind == "cuda" and not torch.cuda.is_available():  # the trainer would quietly take the CPU
            raise UserError(f"this machine has a GPU, but CUDA does not start. `{command_line('doctor')}` may say why.")
        arguments: dict[str, Any] = {"use_cpu": kind == "cpu"}  # without it, every CPU rank takes itself for rank 0
        if kind == "mps" and "torch_empty_cache_steps" not in run.config.trainer_settings:
            arguments["torch_empty_cache_steps"] = _STEPS_BETWEEN_CLEARING_GRAPHS
        return arguments

    def model_arguments(self, run: Run) -> dict[str, Any]:
        """Return the `device_map` that loads the model where the layout wants it."""
        from accelerate import PartialState

        if run.plan.layout.loads_on == "own":  # ZeRO-3 shards as it loads and takes no map; split has one of layers
            return {}
        if run.plan.layout.loads_on == "host":
            return {"device_map": {"": "cpu"}}
        return {"device_map": device_map(run.plan.placement.kind, PartialState())}


def device_map(kind: DeviceKind, state: Any) -> dict[str, int | str]:
    """Return `{"": PartialState().process_index}`, in the form that holds on any machine.

    On one node the local index is the process index. On several, rank 1 of two one-GPU nodes has only `cuda:0`.
    Without CUDA, an index would name a GPU that is not there.
    """
    if kind == "cuda":
        return {"": state.local_process_index}
    return {"": kind}
