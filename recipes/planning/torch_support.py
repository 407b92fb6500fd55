"""Whether the installed torch can use this machine's GPUs, found without importing it."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence

from recipes.compat.library_fields import torch_build
from recipes.planning.machine import Machine

TRITON_NEEDS = "Triton needs a C compiler and Python's headers; on Debian and Ubuntu, `apt install gcc python3-dev`."
_WAY_OUT = "To train on the CPU instead, set CUDA_VISIBLE_DEVICES to nothing."
# From torch 2.11 on, builds for this CUDA or a later one lack the cards before Turing, and earlier ones Blackwell.
_TURNING_POINT, _TURING, _BLACKWELL = (12, 8), (7, 5), (10, 0)
_INSTALL = "pip install --force-reinstall '{}' --index-url https://download.pytorch.org/whl/{}"


def torch_problem(machine: Machine, used: Sequence[str] = ()) -> str | None:
    """`used` has the GPUs' ids. Without any, all count."""
    if machine.is_rocm:  # which torch itself has described
        return None
    if (built_for := torch_build()["cuda"]) is None:
        return f"this machine has a GPU, but its torch was built without CUDA. Install a CUDA build. {_WAY_OUT}"
    version = tuple(map(int, built_for.split(".")[:2]))
    gpus = [gpu for gpu in machine.gpus if not gpu.fault and gpu.uuid in (used or [gpu.uuid])]
    if machine.newest_cuda and version[0] > machine.newest_cuda and not _computes_on(*(gpu.uuid for gpu in gpus[:1])):
        return (
            f"torch was built for CUDA {built_for}, but the driver ({machine.driver}) runs only CUDA "
            f"{machine.newest_cuda}. Install a torch built for that, or a newer driver. {_WAY_OUT}"
        )
    is_new = version >= _TURNING_POINT
    for gpu in gpus:
        if (gpu.capability < _TURING if is_new else gpu.capability >= _BLACKWELL) and not _computes_on(gpu.uuid):
            command = _INSTALL.format("torch<2.15", "cu126") if is_new else _INSTALL.format("torch", "cu130")
            return f"torch's build for CUDA {built_for} has no kernels for a {gpu.name}. This one has:\n{command}"
    return None


def _computes_on(*gpus: str) -> bool:
    """A container may bring libraries for an older driver, and a build from source more kernels. Only a trial tells."""
    trial = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda').add(1).item()"]
    visible = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    return subprocess.run(trial, env=visible, capture_output=True, check=False).returncode == 0
