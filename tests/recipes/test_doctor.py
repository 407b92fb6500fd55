import itertools
import json
from pathlib import Path

import pytest

from plugins.fast.parts import SITUATIONAL, Part
from recipes.config.compose import compose
from recipes.doctor.trials import trials_for
from recipes.planning.hardware import described_machine
from recipes.planning.placement import place
from tests.support import forked
from tests.support.runs import plugin, python

pytestmark = pytest.mark.processes


def test_a_sound_machine_passes_and_json_is_all_that_is_printed():
    report = json.loads(python("-m", "recipes.doctor", "json=true").stdout)
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert report["ok"]
    assert [statuses[name] for name in ("versions", "bitsandbytes", "fused head", "all-reduce")] == ["ok"] * 4
    assert (statuses["GPUs"], statuses["hub"]) == ("warning", "warning")


def test_each_failed_check_gives_its_fix():
    Path("bitsandbytes.py").write_text("raise OSError('libcudart.so is missing')")
    Path("file").touch()
    output = python("-m", "recipes.doctor", "output_dir=file/runs", code=1).stdout
    lines = output.splitlines()
    failed = [(line, after) for line, after in itertools.pairwise(lines) if line.startswith("failed")]
    assert ["libcudart.so is missing" in failed[0][0], "disk for runs" in failed[-1][0]] == [True, True]
    assert all("Fix: " in after for _, after in failed)


def trials(*overrides, code):
    report = json.loads(forked.python("-m", "recipes.doctor", "train=true", "json=true", *overrides, code=code).stdout)
    assert report["ok"] == (code == 0)
    return {
        status: {one["name"]: one["detail"] for one in report["trials"] if one["status"] == status}
        for status in ("passed", "failed", "skipped")
    }


def test_training_passes_in_every_precision_and_layout_that_a_cpu_has():
    seen = trials(code=0)
    assert set(seen["skipped"]) == {"split", "flash attention", "Triton kernels"}
    assert {"fp32", "bf16", "fp16", "fp8", "nf4, bf16", "ddp", "fsdp", "zero2", "zero3", "fused LoRA"} <= {
        *seen["passed"]
    }


def test_a_part_that_is_off_a_wrong_result_and_a_crash_each_fail(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # the runs are kept
    failed = trials(*plugin("Broken"), code=1)["failed"]
    assert set(failed) == {"fp16", "fused LoRA", "ddp", "zero3"}
    assert "off in fp16: against the plain path" in failed["fused LoRA"]
    assert "from plain fp32 on 2 CPU ranks" in failed["ddp"]
    assert "ZeroDivisionError: on purpose" in failed["zero3"]


@pytest.mark.parametrize(
    ("hardware", "skipped", "lacks"),
    [
        ("h100 devices=2", set(), set()),
        ("a10g", {"fp8", "split", "ddp", "split, bf16", "ddp, bf16"}, {"FP8 matmuls"}),
        (
            "t4",
            {"bf16", "fp8", "split", "ddp", "split, fp16", "ddp, fp16", "zero2, fp16", "zero3, fp16"},
            {"FP8 matmuls", "flash attention"},
        ),
    ],
)
def test_a_gpu_is_held_to_all_that_it_can_do(hardware, skipped, lacks):
    config = compose("sft", f"hardware={hardware}".split())
    machine = described_machine(config)
    catalogue = trials_for(machine, place(config, None, machine, None))
    assert {trial.name for trial in catalogue if trial.why_skipped} == skipped
    assert (
        set().union(*(trial.parts for trial in catalogue if not trial.why_skipped)) == set(Part) - lacks - SITUATIONAL
    )
