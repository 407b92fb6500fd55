"""Reading GPUs through NVML, whose answers stand in for a driver here."""

from types import SimpleNamespace

import pynvml
import pytest

from recipes.planning.machine import Machine, inspect_machine, torch_problem

GIB = 2**30


@pytest.fixture
def _two_cards(monkeypatch):
    """A T4 that is in use, and an A100 with one MIG slice. A handle is the device's UUID."""
    used = {"GPU-aa": 15, "GPU-bb": 0, "MIG-cc": 0}
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.1",
        "nvmlSystemGetCudaDriverVersion": lambda: 13000,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": list(used).__getitem__,
        "nvmlDeviceGetHandleByUUID": str,
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": {"MIG-cc": "GPU-bb"}.__getitem__,
        "nvmlDeviceGetUUID": str,
        "nvmlDeviceGetName": lambda handle: "T4" if handle == "GPU-aa" else "A100",
        "nvmlDeviceGetCudaComputeCapability": {"GPU-aa": (7, 5), "GPU-bb": (8, 0)}.__getitem__,
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=16 * GIB, used=used[handle] * GIB),
    }
    monkeypatch.setattr("sys.platform", "linux")
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)


@pytest.mark.usefixtures("_two_cards")
@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, [("GPU-aa", (7, 5), True), ("GPU-bb", (8, 0), False)]),
        ("1", [("GPU-bb", (8, 0), False)]),
        ("GPU-bb", [("GPU-bb", (8, 0), False)]),
        ("MIG-cc", [("MIG-cc", (8, 0), False)]),
        ("", []),
    ],
)
def test_only_the_visible_gpus_are_described(setting, expected, monkeypatch):
    if setting is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [(gpu.uuid, gpu.capability, gpu.is_busy) for gpu in inspect_machine().gpus] == expected


def test_a_torch_without_cuda_is_found_out_before_anything_is_downloaded():
    import torch

    assert ("built without CUDA" in (torch_problem(Machine()) or "")) == (torch.version.cuda is None)
