"""The checks and the trials of `recipes.doctor`."""

import itertools
import json
import sys
from pathlib import Path

import pytest

from plugins.fast.parts import Part
from recipes.config.compose import compose
from recipes.doctor.checks import check_machine
from recipes.doctor.trials import trials_for
from recipes.planning.hardware import described_machine
from recipes.planning.machine import inspect_machine
from recipes.planning.placement import choose_placement
from tests.support import forked
from tests.support.runs import plugin, python

pytestmark = pytest.mark.processes


def test_a_sound_machine_passes_and_json_is_all_that_is_printed():
    report = json.loads(python("-m", "recipes.doctor", "json=true").stdout)
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert report["ok"]
    assert [statuses[name] for name in ("versions", "bitsandbytes", "fused head", "all-reduce")] == ["ok"] * 4
    assert (statuses["GPUs"], statuses["hub"]) == ("warning", "warning")


@pytest.mark.slow
def test_each_failed_check_gives_its_fix():
    Path("bitsandbytes.py").write_text("raise OSError('libcudart.so is missing')")
    Path("file").touch()
    output = python("-m", "recipes.doctor", "output_dir=file/runs", code=1).stdout
    lines = output.splitlines()
    failed = [(line, after) for line, after in itertools.pairwise(lines) if line.startswith("failed")]
    assert "libcudart.so is missing" in failed[0][0]
    assert "disk for runs" in failed[-1][0]
    assert all("Fix: " in after for _, after in failed)


def test_the_version_is_that_of_the_copy_that_is_imported(tmp_path, monkeypatch):
    import datasets

    shadowed = tmp_path / "later" / "datasets-0.1.dist-info"
    shadowed.mkdir(parents=True)
    (shadowed / "METADATA").write_text("Metadata-Version: 2.1\nName: datasets\nVersion: 0.1\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(shadowed.parent)])
    config = compose("sft")
    machine = inspect_machine()
    versions = next(check_machine(config, machine, choose_placement(config, None, machine, None)))
    assert versions.status == "ok"
    assert f"datasets {datasets.__version__}" in versions.detail


def trials(*overrides, code):
    """Run `doctor train=true`, expecting an exit code. Return each trial's detail, by its status and then its name."""
    report = json.loads(forked.python("-m", "recipes.doctor", "train=true", "json=true", *overrides, code=code).stdout)
    assert report["ok"] == (code == 0)
    details = {"passed": {}, "failed": {}, "skipped": {}}
    for trial in report["trials"]:
        details[trial["status"]][trial["name"]] = trial["detail"]
    return details


@pytest.mark.slow
def test_every_job_passes_in_every_precision_and_layout_that_a_cpu_has():
    seen = trials(code=0)
    of_a_gpu = {
        "sft, split, fp32",
        "grpo, nf4, vLLM, bf16",
        "flash attention",
        "memory-efficient attention",
        "Triton kernels",
    }
    assert set(seen["skipped"]) == of_a_gpu
    layouts = [f"{layout}, fp32" for layout in ("ddp", "fsdp", "zero2", "zero3", "context")]
    of_sft = ["fp32", "bf16", "fp16", "fp8", "nf4, bf16", "tiled rows, bf16", *layouts]
    others = ["dpo, bf16", "kto, bf16", "distill, bf16", "grpo, nf4, fp32", "images, bf16", "predict, fp32"]
    parts = ["fused LoRA", "tiled MLP", "context parallelism"]
    assert {*(f"sft, {name}" for name in of_sft), *others, *parts} <= set(seen["passed"])


@pytest.mark.slow
def test_a_part_that_is_off_a_wrong_result_and_a_crash_each_fail(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # the runs are kept
    failed = trials(*plugin("Broken"), code=1)["failed"]
    assert set(failed) == {"sft, fp16", "fused LoRA", "sft, ddp, fp32", "sft, context, fp32", "sft, zero3, fp32"}
    assert "off in sft, fp16: against the plain path" in failed["fused LoRA"]
    assert "from sft, plain fp32 on 2 CPU ranks" in failed["sft, ddp, fp32"]
    assert "ZeroDivisionError: on purpose" in failed["sft, zero3, fp32"]


def of_two_gpus(half_precision):
    """Return the names of the SFT trials that need two GPUs, without the `sft, ` that they begin with."""
    return {
        f"{layout}, {precision}" for layout in ("split", "ddp", "context") for precision in ("fp32", half_precision)
    }


@pytest.mark.parametrize(
    ("hardware", "skipped", "lacks"),
    [
        ("h100 devices=2", set(), set()),
        ("a10g", {"fp8", *of_two_gpus("bf16")}, {Part.FP8, Part.CONTEXT}),
        (
            "t4",
            {"bf16", "fp8", "zero2, fp16", "zero3, fp16", *of_two_gpus("fp16")},
            {Part.FP8, Part.CONTEXT, Part.FLASH},
        ),
    ],
)
def test_a_gpu_is_held_to_all_that_it_can_do(hardware, skipped, lacks):
    config = compose("sft", f"hardware={hardware}".split())
    machine = described_machine(config)
    catalogue = trials_for(machine, choose_placement(config, None, machine, None))
    skipped_names = {trial.name for trial in catalogue if trial.why_skipped and "vLLM" not in trial.name}
    assert skipped_names == {f"sft, {name}" for name in skipped}
    held_to = set().union(*(trial.parts for trial in catalogue if not trial.why_skipped))
    assert held_to == set(Part) - lacks - {Part.RECURRENT}
