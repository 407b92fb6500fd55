"""Every GPU case, on a described machine."""

import re
import sys

import pytest

from recipes import UserError
from recipes.config.compose import compose
from recipes.distributed.launcher import Launcher, find_launcher
from recipes.planning.machine import Gpu, Machine, visible_gpus
from recipes.system.cpu import Cpu, parse_cpuinfo
from tests.support.commands import command
from tests.support.runs import make_plan

pytestmark = pytest.mark.quick


def machine(*used_shares, name="A100", capability=(8, 0)):
    return Machine(tuple(Gpu(f"GPU-{n}a", name, capability, 100, used) for n, used in enumerate(used_shares)))


def plan(overrides, on, launcher=None):
    return make_plan(compose("sft", overrides.split()), on, launcher)


T4S = machine(90, 0, name="T4", capability=(7, 5))
TWO_RANKS = Launcher("torchrun", world_size=2, local_world_size=2)


@pytest.mark.parametrize(
    ("overrides", "on", "gpus", "layout"),
    [
        ("", machine(0, 1, 0), "012", "ddp"),
        ("parallel=ddp", machine(0, 0), "01", "ddp"),
        ("parallel=ddp", machine(0), "0", "single"),
        ("parallel=single", machine(50, 0, 0), "1", "single"),
        ("", T4S, "1", "single"),
        ("", machine(90, 50), "1", "single"),
        ("devices=2", machine(90, 50, 0), "12", "ddp"),
        ("", machine(*[0] * 8), "01234567", "ddp"),
        ("devices=[4,5,6,7]", machine(*[0] * 8), "4567", "ddp"),
        ("parallel=fsdp", machine(0, 90, 0), "02", "fsdp"),
        ("parallel=zero3 parallel.offload=true", machine(0), "0", "zero3"),
        ("devices=[2,0]", machine(90, 0, 0), "20", "ddp"),
    ],
)
def test_each_rank_gets_its_own_gpu(overrides, on, gpus, layout):
    chosen = plan(overrides, on)
    assert chosen.placement.gpus == tuple(f"GPU-{n}a" for n in gpus)
    assert (chosen.placement.world_size, chosen.parallel.value) == (len(gpus), layout)


def test_ranks_of_a_launcher_agree_although_they_see_each_other_fill_the_gpus():
    two_nodes = Launcher("torchrun", rank=3, local_rank=1, world_size=4, local_world_size=2)
    placement = plan("", machine(90, 0, 0), two_nodes).placement
    assert (placement.gpus, placement.world_size) == (("GPU-0a", "GPU-1a"), 4)


def test_two_ranks_may_share_a_gpu_as_two_nodes_would():
    launcher = find_launcher({"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0"})
    assert plan("", machine(0), launcher).placement.gpus == ("GPU-0a",)


@pytest.mark.parametrize(
    ("on", "kind", "precision"),
    [
        (machine(0), "cuda", "bf16"),
        (T4S, "cuda", "fp16"),
        (Machine(), "cpu", "fp32"),
        (Machine(has_apple_gpu=True), "mps", "fp32"),
    ],
)
def test_precision_follows_the_hardware_and_quantization_never_does(on, kind, precision):
    chosen = plan("model=llama2_7b", on)
    assert (chosen.placement.kind, chosen.precision.value, chosen.quantization.value) == (kind, precision, "nf4")
    assert plan("model=llama2_7b adapter=none", on).quantization.value == plan("", on).quantization.value == "none"


@pytest.mark.parametrize(
    ("overrides", "on", "launcher", "expected"),
    [
        ("devices=3", machine(0, 0), None, "2 GPUs are visible"),
        ("devices=[2]", machine(0, 0), None, "counted from 0"),
        ("devices=[1,1]", machine(0, 0), None, "twice"),
        ("devices=[0]", Machine(), None, "give a count"),
        ("devices=2 parallel=single", Machine(), None, "Use parallel=ddp"),
        ("parallel=fsdp quantization=int8", machine(0, 0), None, "int8 weights cannot be sharded"),
        ("parallel=zero3 model=llama2_7b", machine(0, 0), None, "Use parallel=fsdp"),
        ("parallel=fsdp quantization=nf4 adapter=dora", machine(0, 0), None, "plain LoRA only"),
        ("parallel=fsdp train.optim=adafactor", machine(0, 0), None, "does not work on the shards"),
        ("parallel=fsdp", Machine(has_apple_gpu=True), None, "Apple"),
        ("parallel=fsdp parallel.offload=true", T4S, None, "Use parallel=zero3"),
        ("parallel.offload=true", machine(0, 0), None, "needs a sharded layout"),
        ("parallel=split", machine(0, 0), TWO_RANKS, "cannot run under torchrun"),
        ("parallel=split", T4S, None, "needs several GPUs"),
        ("parallel=split devices=2", Machine(), None, "needs several GPUs"),
        ("parallel=ddp", machine(0), Launcher("accelerate launch", layout="fsdp"), "asks for fsdp, but parallel=ddp"),
        ("", machine(0), Launcher("accelerate launch", layout="zero1"), "Set zero_stage to 2 or 3"),
        ("precision=bf16", T4S, None, "Use precision=fp16"),
        ("precision=fp16", Machine(), None, "use precision=fp32"),
        ("", machine(0), TWO_RANKS, "1 GPU is visible"),
        ("devices=3", Machine(), TWO_RANKS, "Leave devices= out"),
        ("parallel=single", Machine(), TWO_RANKS, "started 2 ranks"),
        ("precision=fp32", machine(0), Launcher("accelerate launch", precision="bf16"), "Leave one of them out"),
    ],
)
def test_what_cannot_work_is_refused(overrides, on, launcher, expected):
    with pytest.raises(UserError, match=expected):
        plan(overrides, on, launcher)


@pytest.mark.parametrize(("setting", "expected"), [("2,0", "20"), ("GPU-1", "1"), ("0,7,1", "0"), ("", ""), ("-1", "")])
def test_cuda_visible_devices_is_read_as_cuda_reads_it(setting, expected):
    assert [gpu.uuid for gpu in visible_gpus(machine(0, 0, 0).gpus, setting)] == [f"GPU-{n}a" for n in expected]


def test_a_skipped_gpu_is_named():
    assert "skipped GPU 0" in plan("", T4S).placement.reason


def test_a_busy_gpu_is_avoided_or_named_under_a_launcher_too():
    assert plan("", T4S, Launcher("accelerate launch", has_group=False)).placement.gpus == ("GPU-1a",)
    assert "other work is filling GPU 0" in plan("", T4S, TWO_RANKS).placement.reason


def test_split_is_one_rank_with_all_the_gpus():
    placement = plan("parallel=split devices=[4,5,6,7]", machine(*[0] * 8)).placement
    assert (placement.world_size, placement.stages, placement.gpus[0]) == (1, 4, "GPU-4a")


def test_an_srun_task_that_sees_only_its_own_gpu_takes_it():
    launcher = Launcher("srun", rank=7, local_rank=3, world_size=8, local_world_size=4)
    placement = plan("", machine(0), launcher).placement
    assert (placement.gpus, placement.world_size) == (("GPU-0a",), 8)


def test_a_missing_extra_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(UserError, match="pip install deepspeed"):
        plan("parallel=zero2", machine(0, 0))


def test_fp8_needs_a_gpu_that_has_it():
    assert plan("precision=fp8", machine(0, name="L4", capability=(8, 9))).precision.value == "fp8"
    for without in (machine(), machine(0)):
        with pytest.raises(UserError, match="needs an Ada or Hopper GPU"):
            plan("precision=fp8", without)


@pytest.mark.parametrize(
    ("cpuinfo", "has_bf16", "prefers_onednn"),
    [
        ("vendor_id : AuthenticAMD\nflags : avx2 avx512f avx512_bf16", True, True),
        ("vendor_id : GenuineIntel\nflags : avx2 avx512f amx_bf16", True, False),
        ("vendor_id : AuthenticAMD\nflags : avx2", False, False),
    ],
)
def test_a_cpu_stays_in_fp32_and_is_told_of_its_bf16(cpuinfo, has_bf16, prefers_onednn):
    cpu = parse_cpuinfo(cpuinfo)
    assert cpu == Cpu(has_bf16, prefers_onednn)
    precision = plan("", Machine(cpu=cpu)).precision
    assert (precision.value, "precision=bf16" in precision.reason) == ("fp32", has_bf16)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gemma3_4b", "gemma4_e4b", "qwen3_5_9b"])
def test_a_family_that_overflows_fp16_gets_fp32_on_a_t4_and_the_plan_says_why(model):
    def said(*more):
        return " ".join(command("plan", f"model={model}", "hardware=t4", *more)[0].replace("│", "").split())

    assert re.search(r"fp32 \(t4 has no bf16, and .* overflows fp16", said())
    assert "is known to overflow it" in said("precision=fp16")
