"""Describes this machine's GPUs through NVML, which neither imports torch nor starts CUDA."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    capability: tuple[int, int]
    total_bytes: int
    used_bytes: int = 0


@dataclass(frozen=True)
class Machine:
    # The GPUs that this process may use, in the order in which CUDA numbers them.
    gpus: tuple[Gpu, ...] = ()
    has_apple_gpu: bool = False
    why_no_gpu: str = "no NVIDIA GPU was found"


def inspect_machine() -> Machine:
    if sys.platform == "darwin":
        return Machine(has_apple_gpu=platform.machine() == "arm64")
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return Machine()
    except pynvml.NVMLError as error:
        return Machine(why_no_gpu=f"the NVIDIA driver answered: {error}")
    try:
        gpus = [_describe(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in range(pynvml.nvmlDeviceGetCount())]
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        if setting is None or not gpus:
            return Machine(tuple(gpus))
        slices = [_describe_slice(name.strip()) for name in setting.split(",") if name.strip().startswith("MIG-")]
        visible = visible_gpus(gpus, setting, [gpu for gpu in slices if gpu])
        return Machine(visible, why_no_gpu=f"CUDA_VISIBLE_DEVICES={setting} names no GPU")
    finally:
        pynvml.nvmlShutdown()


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
