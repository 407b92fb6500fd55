"""Whether the installed torch can use this machine's GPUs, found without importing it."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence

from recipes.compat.library_fields import torch_build
from recipes.planning.machine import Gpu, Machine

TRITON_NEEDS = "Triton needs a C compiler and Python's headers; on Debian and Ubuntu, `apt install gcc python3-dev`."
_CPU_ADVICE = "To train on the CPU instead, set CUDA_VISIBLE_DEVICES to nothing."
# From torch 2.11 on, builds for this CUDA or a later one lack kernels for the cards before Turing. Builds for an
# earlier CUDA lack kernels for Blackwell.
_FIRST_CUDA_WITH_BLACKWELL = (12, 8)
_TURING = (7, 5)
_BLACKWELL = (10, 0)
_INSTALL_COMMAND = "pip install --force-reinstall '{}' --index-url https://download.pytorch.org/whl/{}"


def torch_problem(machine: Machine, used: Sequence[str] = ()) -> str | None:
    """Return why the installed torch cannot compute on the GPUs, with the fix, or None if it can.

    `used` has the UUIDs of the GPUs to check. If it is empty, all are checked.
    """
    if machine.is_rocm:  # torch itself has found these GPUs
        return None
    built_for = torch_build()["cuda"]
    if built_for is None:
        return f"this machine has a GPU, but its torch was built without CUDA. Install a CUDA build. {_CPU_ADVICE}"

    gpus = [gpu for gpu in machine.gpus if not gpu.fault]
    if used:
        gpus = [gpu for gpu in gpus if gpu.uuid in used]
    return _old_driver_problem(machine, gpus, built_for) or _missing_kernels_problem(gpus, built_for)


def _old_driver_problem(machine: Machine, gpus: Sequence[Gpu], built_for: str) -> str | None:
    """Return a message if the driver cannot run the CUDA version that torch was `built_for`."""
    major_version = int(built_for.split(".")[0])
    is_driver_too_old = machine.newest_cuda and major_version > machine.newest_cuda
    if is_driver_too_old and not _computes_on(gpus[:1]):
        return (
            f"torch was built for CUDA {built_for}, but the driver ({machine.driver}) runs only CUDA "
            f"{machine.newest_cuda}. Install a torch built for that, or a newer driver. {_CPU_ADVICE}"
        )
    return None


def _missing_kernels_problem(gpus: Sequence[Gpu], built_for: str) -> str | None:
    """Return a message if torch's build for the CUDA version `built_for` has no kernels for one of the GPUs."""
    cuda_version = tuple(int(number) for number in built_for.split(".")[:2])
    if cuda_version >= _FIRST_CUDA_WITH_BLACKWELL:
        unsupported = [gpu for gpu in gpus if gpu.capability < _TURING]
        command = _INSTALL_COMMAND.format("torch<2.15", "cu126")
    else:
        unsupported = [gpu for gpu in gpus if gpu.capability >= _BLACKWELL]
        command = _INSTALL_COMMAND.format("torch", "cu130")

    for gpu in unsupported:
        if not _computes_on([gpu]):
            return (
                f"torch's build for CUDA {built_for} has no kernels for a {gpu.name}. Install one that has:\n{command}"
            )
    return None


def _computes_on(gpus: Sequence[Gpu]) -> bool:
    """Return whether torch can add two numbers, in a new process that sees only these GPUs.

    Version numbers cannot tell: a container may bring libraries for an older driver, and a build from source may have
    more kernels.
    """
    trial = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda').add(1).item()"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}
    return subprocess.run(trial, env=environment, capture_output=True, check=False).returncode == 0
