"""Describes this machine's GPUs through NVML, which neither imports torch nor starts CUDA."""

from __future__ import annotations

import os
import platform
import runpy
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pynvml

from recipes.compat.library_fields import package_folder
from recipes.system.cpu import Cpu, this_cpu


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    capability: tuple[int, int]
    total_bytes: int
    used_bytes: int = 0

    @property
    def is_busy(self) -> bool:
        """A desktop or an idle process holds a little. With more than that in use, someone is working on it."""
        return self.used_bytes > 0.2 * self.total_bytes


@dataclass(frozen=True)
class Machine:
    # The GPUs that this process may use, in the order of CUDA_VISIBLE_DEVICES, or else of nvidia-smi.
    gpus: tuple[Gpu, ...] = ()
    has_apple_gpu: bool = False
    why_no_gpu: str = "no NVIDIA GPU was found"
    driver: str = ""
    newest_cuda: int | None = None  # the major version that the driver can run
    cpu: Cpu = field(default_factory=Cpu)


def inspect_machine() -> Machine:
    return replace(_inspect_gpus(), cpu=this_cpu())


def _inspect_gpus() -> Machine:
    if sys.platform == "darwin":
        return Machine(has_apple_gpu=platform.machine() == "arm64" and os.environ.get("CUDA_VISIBLE_DEVICES") != "")
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return Machine()
    except pynvml.NVMLError as error:
        return Machine(why_no_gpu=f"the NVIDIA driver answered: {error}")
    try:
        gpus = [_describe(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in range(pynvml.nvmlDeviceGetCount())]
        driver, cuda = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion() // 1000
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        if setting is None or not gpus:
            return Machine(tuple(gpus), driver=driver, newest_cuda=cuda)
        slices = [_describe_slice(name.strip()) for name in setting.split(",") if name.strip().startswith("MIG-")]
        visible = visible_gpus(gpus, setting, [gpu for gpu in slices if gpu])
        return Machine(
            visible, why_no_gpu=f"CUDA_VISIBLE_DEVICES={setting} names no GPU", driver=driver, newest_cuda=cuda
        )
    finally:
        pynvml.nvmlShutdown()


def torch_problem(machine: Machine) -> str | None:
    """Why the installed torch cannot use this machine's GPUs, found without importing it."""
    built_for = runpy.run_path(str(package_folder("torch") / "version.py"))["cuda"]
    way_out = "To train on the CPU instead, set CUDA_VISIBLE_DEVICES to nothing."
    if built_for is None:
        return f"this machine has a GPU, but its torch was built without CUDA. Install a CUDA build. {way_out}"
    if machine.newest_cuda and int(built_for.partition(".")[0]) > machine.newest_cuda and not _cuda_starts():
        return (
            f"torch was built for CUDA {built_for}, but the driver ({machine.driver}) runs only CUDA "
            f"{machine.newest_cuda}. Install a torch built for that, or a newer driver. {way_out}"
        )
    return None


def _cuda_starts() -> bool:
    """Containers can bring libraries that run a newer CUDA on an older driver, so only a trial can tell."""
    trial = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", trial], capture_output=True, check=False).returncode == 0


def visible_gpus(gpus: Sequence[Gpu], setting: str, mig_slices: Sequence[Gpu] = ()) -> tuple[Gpu, ...]:
    """What CUDA makes of CUDA_VISIBLE_DEVICES: indexes or the starts of UUIDs, up to the first that names nothing."""
    visible = []
    for name in map(str.strip, setting.split(",")):
        if name.isdecimal():
            found = list(gpus[int(name) : int(name) + 1])
        else:
            found = [gpu for gpu in (*gpus, *mig_slices) if name and gpu.uuid.startswith(name)]
        if len(found) != 1:
            break
        visible.append(found[0])
    return tuple(dict.fromkeys(visible))


def _describe(handle: Any, card: Any = None) -> Gpu:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, used = memory.total, memory.used
    except pynvml.NVMLError:  # unified memory, or a card that is cut into slices
        total = used = 0
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card or handle)
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), (major, minor), total, used)


def _describe_slice(uuid: str) -> Gpu | None:
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        return _describe(handle, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle))
    except pynvml.NVMLError:
        return None
