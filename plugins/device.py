"""Loads the model straight onto the device of the rank that trains it."""

from __future__ import annotations

from typing import Any

from recipes.core.errors import UserError
from recipes.core.plugin import Plugin
from recipes.core.run import DeviceKind, Run


class DevicePlugin(Plugin):
    def trainer_arguments(self, run: Run) -> dict[str, Any]:
        import torch

        kind = run.plan.placement.kind
        if kind == "cuda" and not torch.cuda.is_available():
            raise UserError(
                f"this machine has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build of torch "
                "that suits the driver, or train on the CPU by setting CUDA_VISIBLE_DEVICES to nothing."
            )
        return {"use_cpu": kind == "cpu"}  # without it, every CPU rank takes itself for rank 0

    def model_arguments(self, run: Run) -> dict[str, Any]:
        from accelerate import PartialState

        return {"device_map": device_map(run.plan.placement.kind, PartialState())}


def device_map(kind: DeviceKind, state: Any) -> dict[str, int | str]:
    """`{"": PartialState().process_index}`, made to hold everywhere.

    On one node the local index is the process index. On several, rank 1 of two one-GPU nodes has only `cuda:0`.
    Without CUDA, an index would name a GPU that is not there.
    """
    return {"": state.local_process_index if kind == "cuda" else kind}
