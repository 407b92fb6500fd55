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
_PCI_DISPLAY_CLASS = "0x03"
_PCI_ACCELERATOR_CLASS = "0x12"
_INTEL_INTEGRATED_GRAPHICS = "0000:00:02.0"  # its PCI address
_ROCM_CAPABILITY = (8, 0)  # to a plan, an AMD GPU is like Ampere: it has bf16, but not NVIDIA's kind of FP8
_LIST_GPUS_SCRIPT = (
    "import json, torch; cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count())); "
    "print(json.dumps([[card.name, card.total_memory] for card in cards]))"
)


@dataclass(frozen=True)
class Gpu:
    """One GPU, or one MIG slice of a GPU."""

    uuid: str  # what names it in CUDA_VISIBLE_DEVICES
    name: str
    capability: tuple[int, int]
    total_bytes: int
    used_bytes: int = 0
    fault: str | None = None  # what its driver answered instead of describing it

    @property
    def is_busy(self) -> bool:
        """Return whether other work is using the GPU. A desktop or an idle process holds too little to count."""
        return self.used_bytes > 0.2 * self.total_bytes

    @property
    def is_mig_slice(self) -> bool:
        return self.uuid.startswith("MIG-")


@dataclass(frozen=True)
class Machine:
    """The devices of a real or a described machine."""

    # The GPUs that this process may use, in the order of CUDA_VISIBLE_DEVICES, or else of nvidia-smi.
    gpus: tuple[Gpu, ...] = ()
    has_apple_gpu: bool = False
    why_no_gpu: str = "no NVIDIA GPU was found"
    driver: str = ""
    newest_cuda: int | None = None  # the major version that the driver can run
    cpu: Cpu = field(default_factory=Cpu)
    is_rocm: bool = False
    unused: tuple[str, ...] = ()  # the makers of the machine's accelerators, if it has no usable GPU


@dataclass(frozen=True)
class _Card:
    """A physical NVIDIA GPU, and the MIG slices that it is cut into, if any."""

    whole: Gpu
    slices: tuple[Gpu, ...] = ()


def inspect_machine() -> Machine:
    """Describe this machine's CPU, and the GPUs that this process may use."""
    machine = replace(_inspect_gpus(), cpu=this_cpu())
    are_gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if machine.gpus or are_gpus_hidden:
        return machine
    return replace(machine, unused=tuple(sorted(set(_accelerator_makers()))))


def _inspect_gpus() -> Machine:
    """Describe the visible GPUs, whether they are Apple's, AMD's or NVIDIA's."""
    if sys.platform == "darwin":
        return Machine(has_apple_gpu=platform.machine() == "arm64" and os.environ.get("CUDA_VISIBLE_DEVICES") != "")
    rocm_version = torch_build()["hip"]
    if rocm_version:
        return _inspect_amd(rocm_version)
    return _inspect_nvidia()


def _inspect_nvidia() -> Machine:
    """Describe the visible NVIDIA GPUs through NVML, or say why there are none."""
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return Machine()
    except pynvml.NVMLError as error:
        return Machine(why_no_gpu=f"the NVIDIA driver answered: {error}")
    try:
        cards = [_read_card(index) for index in range(pynvml.nvmlDeviceGetCount())]
        driver = pynvml.nvmlSystemGetDriverVersion()
        newest_cuda = pynvml.nvmlSystemGetCudaDriverVersion() // 1000
    finally:
        pynvml.nvmlShutdown()

    # The number of a card that is cut into slices means its first slice. The rest can be named only by UUID.
    numbered = []
    named_only: list[Gpu] = []
    for card in cards:
        if card.slices:
            numbered.append(card.slices[0])
            named_only.extend([card.whole, *card.slices[1:]])
        else:
            numbered.append(card.whole)

    gpus = tuple(numbered)
    why_no_gpu = Machine.why_no_gpu
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if gpus and setting is not None:
        gpus = visible_gpus(gpus, setting, named_only)
        why_no_gpu = f"CUDA_VISIBLE_DEVICES={setting} names no GPU"

    if gpus and all(gpu.fault for gpu in gpus):
        return Machine(why_no_gpu=f"the NVIDIA driver answered: {gpus[0].fault}")
    return Machine(gpus, why_no_gpu=why_no_gpu, driver=driver, newest_cuda=newest_cuda)


def _inspect_amd(rocm_version: str) -> Machine:
    """Describe the visible AMD GPUs, by asking torch in a new process.

    ROCm's torch presents them as CUDA devices. It lists the visible ones, in the order of the variable that names them.
    """
    listing = subprocess.run([sys.executable, "-c", _LIST_GPUS_SCRIPT], capture_output=True, text=True, check=False)
    cards = []
    if listing.returncode == 0:
        cards = json.loads(listing.stdout.splitlines()[-1])
    if not cards:
        return Machine(why_no_gpu=f"torch was built for ROCm {rocm_version}, and finds no AMD GPU")

    setting = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    ids = setting.split(",") if setting else [str(number) for number in range(len(cards))]
    gpus = []
    for gpu_id, (name, total_bytes) in zip(ids, cards, strict=False):
        gpus.append(Gpu(gpu_id.strip(), name, _ROCM_CAPABILITY, total_bytes))
    return Machine(tuple(gpus), driver=f"ROCm {rocm_version}", is_rocm=True)


def _accelerator_makers() -> Iterator[str]:
    """Yield the maker of each GPU or accelerator on the PCI bus. A server's or a CPU's own graphics do not count."""
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor = (device / "vendor").read_text(encoding="ascii").strip()
            pci_class = (device / "class").read_text(encoding="ascii").strip()
            is_display = pci_class.startswith(_PCI_DISPLAY_CLASS)
            is_gpu = is_display and vendor in _VENDORS and device.name != _INTEL_INTEGRATED_GRAPHICS
            if is_gpu or pci_class.startswith(_PCI_ACCELERATOR_CLASS):
                yield _VENDORS.get(vendor, f"PCI vendor {vendor}")


def visible_gpus(gpus: Sequence[Gpu], setting: str, by_name_only: Sequence[Gpu] = ()) -> tuple[Gpu, ...]:
    """Return the GPUs that CUDA shows if CUDA_VISIBLE_DEVICES is `setting`.

    Each entry is an index into `gpus`, or the start of a UUID, which may also be that of a GPU in `by_name_only`. CUDA
    stops reading at the first entry that does not name exactly one GPU.
    """
    visible = []
    for entry in setting.split(","):
        name = entry.strip()
        if name.isdecimal():
            matches = [gpu for index, gpu in enumerate(gpus) if index == int(name)]
        else:
            matches = [gpu for gpu in (*gpus, *by_name_only) if name and gpu.uuid.startswith(name)]
        if len(matches) != 1:
            break
        if matches[0] not in visible:
            visible.append(matches[0])
    return tuple(visible)


def _read_card(index: int) -> _Card:
    """Ask NVML about the card with this index, and about its MIG slices."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        whole = _read_gpu(handle, card_handle=handle)
    except pynvml.NVMLError as error:  # such as a card that has fallen off the bus. It keeps its number
        return _Card(Gpu(str(index), "a faulty GPU", (0, 0), 0, fault=str(error)))

    slices = []
    with suppress(pynvml.NVMLError):  # most cards cannot be cut into slices
        for number in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(pynvml.NVMLError):  # there is no slice with this number
                slice_handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, number)
                slices.append(_read_gpu(slice_handle, card_handle=handle))

    # A Jetson's UUID lacks the prefix, so CUDA would take its first digits for an index.
    if not whole.uuid.startswith("GPU-"):
        whole = replace(whole, uuid=str(index))
    return _Card(whole, tuple(slices))


def _read_gpu(handle: Any, card_handle: Any) -> Gpu:
    """Ask NVML about a card or a MIG slice. The compute capability is always that of the whole card."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, used = memory.total, memory.used
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):  # unified memory, or a card in slices
        total = used = 0
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card_handle)
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), (major, minor), total, used)
