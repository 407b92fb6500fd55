"""Describes this machine's GPUs without starting CUDA in this process: NVIDIA's through NVML, AMD's through torch."""

from __future__ import annotations

import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pynvml

from recipes.compat.library_fields import torch_build
from recipes.system.cpu import Cpu, this_cpu

PCI_DEVICES = Path("/sys/bus/pci/devices")
_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel", "0x1da3": "Gaudi", "0x1ae0": "Google"}
_DISPLAY, _ACCELERATOR, _INTELS_OWN_GRAPHICS = "0x03", "0x12", "0000:00:02.0"
_OF_ROCM = (8, 0)  # as far as a plan asks: it has bf16, and not NVIDIA's kind of FP8
_ASK_TORCH = (
    "import json, torch; cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count())); "
    "print(json.dumps([[card.name, card.total_memory] for card in cards]))"
)


@dataclass(frozen=True)
class Gpu:
    uuid: str  # what names it in CUDA_VISIBLE_DEVICES
    name: str
    capability: tuple[int, int]
    total_bytes: int
    used_bytes: int = 0
    fault: str | None = None  # what its driver answered instead of describing it

    @property
    def is_busy(self) -> bool:
        """A desktop or an idle process holds a little. With more than that in use, someone is working on it."""
        return self.used_bytes > 0.2 * self.total_bytes

    @property
    def is_slice(self) -> bool:
        return self.uuid.startswith("MIG-")


@dataclass(frozen=True)
class Machine:
    # The GPUs that this process may use, in the order of CUDA_VISIBLE_DEVICES, or else of nvidia-smi.
    gpus: tuple[Gpu, ...] = ()
    has_apple_gpu: bool = False
    why_no_gpu: str = "no NVIDIA GPU was found"
    driver: str = ""
    newest_cuda: int | None = None  # the major version that the driver can run
    cpu: Cpu = field(default_factory=Cpu)
    is_rocm: bool = False
    unused: tuple[str, ...] = ()  # the makers of the accelerators that it has, if it has no usable GPU


def inspect_machine() -> Machine:
    machine = replace(_inspect_gpus(), cpu=this_cpu())
    is_meant = machine.gpus or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return machine if is_meant else replace(machine, unused=tuple(sorted(set(_accelerators()))))


def _inspect_gpus() -> Machine:
    if sys.platform == "darwin":
        return Machine(has_apple_gpu=platform.machine() == "arm64" and os.environ.get("CUDA_VISIBLE_DEVICES") != "")
    if rocm := torch_build()["hip"]:
        return _inspect_amd(rocm)
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return Machine()
    except pynvml.NVMLError as error:
        return Machine(why_no_gpu=f"the NVIDIA driver answered: {error}")
    try:
        cards = [_card_and_slices(index) for index in range(pynvml.nvmlDeviceGetCount())]
        driver, cuda = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion() // 1000
    finally:
        pynvml.nvmlShutdown()
    gpus, why = tuple(slices[0] if slices else card for card, slices in cards), Machine.why_no_gpu
    if gpus and (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        by_name = [gpu for card, slices in cards for gpu in (card, *slices) if gpu not in gpus]
        gpus, why = visible_gpus(gpus, setting, by_name), f"CUDA_VISIBLE_DEVICES={setting} names no GPU"
    if gpus and all(gpu.fault for gpu in gpus):
        return Machine(why_no_gpu=f"the NVIDIA driver answered: {gpus[0].fault}")
    return Machine(gpus, why_no_gpu=why, driver=driver, newest_cuda=cuda)


def _inspect_amd(rocm: str) -> Machine:
    """ROCm's torch calls them CUDA's. It lists the visible ones, in the order of the variable that names them."""
    setting = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    asked = subprocess.run([sys.executable, "-c", _ASK_TORCH], capture_output=True, text=True, check=False)
    if asked.returncode or not (cards := json.loads(asked.stdout.splitlines()[-1])):
        return Machine(why_no_gpu=f"torch was built for ROCm {rocm}, and finds no AMD GPU")
    names = setting.split(",") if setting else map(str, range(len(cards)))
    gpus = (Gpu(uuid.strip(), name, _OF_ROCM, size) for uuid, (name, size) in zip(names, cards, strict=False))
    return Machine(tuple(gpus), driver=f"ROCm {rocm}", is_rocm=True)


def _accelerators() -> Iterator[str]:
    """By their PCI class. A server's or a processor's own graphics do not count."""
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text(encoding="ascii").strip() for name in ("vendor", "class"))
            is_gpu = kind.startswith(_DISPLAY) and vendor in _VENDORS and device.name != _INTELS_OWN_GRAPHICS
            if is_gpu or kind.startswith(_ACCELERATOR):
                yield _VENDORS.get(vendor, f"PCI vendor {vendor}")


def visible_gpus(gpus: Sequence[Gpu], setting: str, by_name_only: Sequence[Gpu] = ()) -> tuple[Gpu, ...]:
    """What CUDA makes of CUDA_VISIBLE_DEVICES: indexes or the starts of UUIDs, up to the first that names nothing."""
    visible = []
    for name in map(str.strip, setting.split(",")):
        if name.isdecimal():
            found = list(gpus[int(name) : int(name) + 1])
        else:
            found = [gpu for gpu in (*gpus, *by_name_only) if name and gpu.uuid.startswith(name)]
        if len(found) != 1:
            break
        visible.append(found[0])
    return tuple(dict.fromkeys(visible))


def _card_and_slices(index: int) -> tuple[Gpu, list[Gpu]]:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        card = _describe(handle, handle)
    except pynvml.NVMLError as error:  # such as one that has fallen off the bus. It keeps its number
        return Gpu(str(index), "a faulty GPU", (0, 0), 0, fault=str(error)), []
    slices = []
    with suppress(pynvml.NVMLError):  # most cards cannot be cut
        for number in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(pynvml.NVMLError):  # a place without a slice
                slices.append(_describe(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, number), handle))
    # A Jetson's lacks the prefix, so CUDA would take its first digits for a number.
    return card if card.uuid.startswith("GPU-") else replace(card, uuid=str(index)), slices


def _describe(handle: Any, card: Any) -> Gpu:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, used = memory.total, memory.used
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):  # unified memory, or a card in slices
        total = used = 0
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), (major, minor), total, used)
