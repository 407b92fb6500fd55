"""Reading GPUs through NVML, whose answers stand in for a driver here."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from recipes import UserError
from recipes.config.compose import compose
from recipes.distributed.launcher import Launcher
from recipes.distributed.spawn import device_environment
from recipes.planning import machine, torch_support
from recipes.planning.machine import Gpu, Machine, inspect_machine
from recipes.planning.torch_support import torch_problem
from tests.support.runs import make_plan

pytestmark = pytest.mark.quick
GIB = 2**30
T4, A100 = Gpu("GPU-aa", "T4", (7, 5), 16 * GIB, 15 * GIB), Gpu("GPU-bb", "A100", (8, 0), 80 * GIB)


@pytest.fixture
def install(monkeypatch):
    """Return a function that makes NVML report the given GPUs. A `Gpu` serves as its own handle.

    None stands for a card that is lost. The `slices` are those of the last card.
    """

    def cards(*gpus, slices=()):
        def card_handle(index):
            if gpus[index] is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
            return gpus[index]

        def most_slices(gpu):
            if gpu is gpus[-1]:
                return 7
            return 0

        def slice_handle(_, index):
            if index >= len(slices):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
            return slices[index]

        answers = {
            "nvmlInit": lambda: None,
            "nvmlShutdown": lambda: None,
            "nvmlSystemGetDriverVersion": lambda: "580.1",
            "nvmlSystemGetCudaDriverVersion": lambda: 13000,
            "nvmlDeviceGetCount": lambda: len(gpus),
            "nvmlDeviceGetHandleByIndex": card_handle,
            "nvmlDeviceGetMaxMigDeviceCount": most_slices,
            "nvmlDeviceGetMigDeviceHandleByIndex": slice_handle,
            "nvmlDeviceGetUUID": lambda gpu: gpu.uuid,
            "nvmlDeviceGetName": lambda gpu: gpu.name,
            "nvmlDeviceGetCudaComputeCapability": lambda gpu: gpu.capability,
            "nvmlDeviceGetMemoryInfo": lambda gpu: SimpleNamespace(total=gpu.total_bytes, used=gpu.used_bytes),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, name, answer)

    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return cards


def placed(*overrides, launcher=None):
    """Return the placement of an SFT run on the machine that NVML reports."""
    return make_plan(compose("sft", overrides), inspect_machine(), launcher).placement


def slices(*names):
    return [Gpu(f"MIG-{name}", "A100 MIG 1g.10gb", (0, 0), 10 * GIB) for name in names]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, [("GPU-aa", (7, 5), True), ("GPU-bb", (8, 0), False), ("MIG-dd", (9, 0), False)]),
        ("1", [("GPU-bb", (8, 0), False)]),
        ("GPU-bb", [("GPU-bb", (8, 0), False)]),
        ("MIG-ee", [("MIG-ee", (9, 0), False)]),
        ("", []),
    ],
)
def test_only_the_visible_gpus_are_described(setting, expected, install, monkeypatch):
    install(T4, A100, Gpu("GPU-cc", "H100", (9, 0), 80 * GIB), slices=slices("dd", "ee"))
    if setting is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [(gpu.uuid, gpu.capability, gpu.is_busy) for gpu in inspect_machine().gpus] == expected


def test_a_faulty_gpu_is_skipped_and_the_others_keep_their_numbers(install):
    install(None, A100)
    assert (placed().gpus, placed("devices=[1]").gpus) == (("GPU-bb",), ("GPU-bb",))
    assert "GPU 0 is not used, since its driver answered: GPU is lost" in placed().warnings[0]
    with pytest.raises(UserError, match="names GPU 0, which cannot take part"):
        placed("devices=[0,1]")
    install(None)
    assert (placed().kind, placed().reason) == ("cpu", "the NVIDIA driver answered: GPU is lost")


def test_a_display_card_is_no_rank_unless_it_is_named_or_alone(install):
    display = Gpu("GPU-dd", "T400", (7, 5), 2 * GIB)
    install(display, A100)
    assert placed().gpus == placed(launcher=Launcher("torchrun")).gpus == ("GPU-bb",)
    assert "T400 of 2 GiB" in placed().warnings[0]
    assert placed("devices=[0]").gpus == ("GPU-dd",)
    install(display)
    assert placed().gpus == ("GPU-dd",)


def test_mig_slices_are_never_given_to_ddp(install, monkeypatch):
    install(A100, slices=slices("dd", "ee"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-dd,MIG-ee")
    assert (placed().gpus, placed("devices=[1]").gpus) == (("MIG-dd",), ("MIG-ee",))
    for devices in ("2", "[0,1]"):
        with pytest.raises(UserError, match="NCCL cannot join a MIG slice"):
            placed(f"devices={devices}")


def test_a_jetson_is_named_by_its_number(install):
    install(Gpu("36baf986-26a8-5222-9d8b-823b8d219ea6", "Orin (nvgpu)", (8, 7), 0))
    assert device_environment(placed())["CUDA_VISIBLE_DEVICES"] == "0"


def test_a_task_that_sees_only_its_own_gpu_is_told_which_line_to_change(install):
    install(A100)
    (warning,) = placed(launcher=Launcher("srun", world_size=8, local_world_size=4)).warnings
    assert "replace --gpus-per-task=1 or --gpu-bind by --gpus-per-node" in warning
    assert not placed(launcher=Launcher("srun", world_size=2)).warnings


def test_a_torch_without_cuda_is_found_out_before_anything_is_downloaded():
    import torch

    assert ("built without CUDA" in (torch_problem(Machine()) or "")) == (torch.version.cuda is None)


@pytest.mark.parametrize(
    ("capability", "cuda", "build"),
    [
        ((7, 0), "13.0", "cu126"),
        ((6, 0), "12.8", "cu126"),
        ((12, 0), "12.6", "cu130"),
        ((7, 0), "12.6", None),
        ((7, 5), "13.0", None),
    ],
)
def test_a_gpu_that_torchs_build_has_no_kernels_for_gets_the_build_that_has(capability, cuda, build, monkeypatch):
    monkeypatch.setattr(torch_support, "torch_build", lambda: {"cuda": cuda})
    monkeypatch.setattr(torch_support, "_computes_on", lambda *_: False)
    both = Machine((Gpu("GPU-cc", "card", capability, GIB), A100), newest_cuda=13)
    problem = torch_problem(both)
    assert (problem and problem.rpartition("/")[2]) == build
    assert torch_problem(both, used=[A100.uuid]) is None


def test_amds_gpus_are_found_through_torch_and_narrowed_by_their_own_variable(monkeypatch):
    cards = subprocess.CompletedProcess([], 0, json.dumps([["Instinct MI300X", 192 * GIB]] * 2))
    monkeypatch.setattr(machine, "torch_build", lambda: {"hip": "7.1"})
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: cards)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,6")
    found = inspect_machine()
    plan = make_plan(compose("sft"), found)
    assert (plan.placement.gpus, plan.parallel.value, plan.precision.value) == (("4", "6"), "ddp", "bf16")
    assert torch_problem(found) is None
    assert device_environment(placed("devices=[1]"))["HIP_VISIBLE_DEVICES"] == "6"


@pytest.mark.parametrize(
    ("vendor", "kind", "said"),
    [
        ("0x1002", "0x030000", "by AMD, but the run takes the CPU. To use it, install ROCm"),
        ("0x10de", "0x030200", "by NVIDIA"),
        ("0x1da3", "0x120000", "by Gaudi"),
        ("0x1a03", "0x030000", None),  # a server's console
    ],
)
def test_an_accelerator_that_is_not_used_gets_a_warning(vendor, kind, said, install, monkeypatch):
    install()
    device = Path("pci/0000:41:00.0")
    device.mkdir(parents=True)
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{kind}\n")
    monkeypatch.setattr(machine, "PCI_DEVICES", Path("pci"))
    if said:
        (warning,) = placed().warnings
        assert said in warning
    else:
        assert not placed().warnings

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not placed().warnings


def test_a_plugins_file_is_imported_with_only_the_runs_gpus_visible(install, monkeypatch):
    from recipes.pipeline import checks
    from recipes.sft import RECIPE

    install(T4, A100)
    monkeypatch.setattr(checks, "torch_problem", lambda *_: None)
    code = "import os, recipes\nSEEN = os.environ.get('CUDA_VISIBLE_DEVICES')\nclass Early(recipes.Plugin): ...\n"
    Path("early_plugin.py").write_text(code)
    config = compose("sft", ["devices=[1]", "+plugins.early._target_=early_plugin.Early"])
    planner = checks.check(RECIPE, config, (), None, has_table=False)[1]
    assert __import__("early_plugin").SEEN == "GPU-bb"
    assert len(planner.machine.gpus) == len(inspect_machine().gpus) == 2


def test_a_nodes_task_tells_of_a_busy_gpu_and_leaves_a_list_its_numbers(install, monkeypatch):
    from recipes.pipeline import checks
    from recipes.sft import RECIPE

    install(T4, A100)
    monkeypatch.setattr(checks, "torch_problem", lambda *_: None)
    free, listed = (
        checks.place_on_node(RECIPE, compose("sft", [asked]), (), has_table=False)
        for asked in ("parallel.context=2", "devices=[1]")
    )
    assert (free.gpus, free.warnings) == (("GPU-bb",), ("this node skipped GPU 0, which other work is filling.",))
    assert (listed.world_size, listed.gpus) == (1, ("GPU-aa", "GPU-bb"))
