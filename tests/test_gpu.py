"""What needs real CUDA. One GPU is enough, and no extra is needed."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pictures import picture_run
from tests.support.runs import PLAIN_SGD, Result, assert_same_training, free_port, plugin, python, torchrun, with_tests

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpus")]
both_recipes = pytest.mark.parametrize("recipe", ["sft", "dpo"])
NO_FAULT = {
    "flash attention": ("it needs an Ampere GPU or newer", "it needs 16 bits"),
    "FP8 matmuls": ("it needs precision=fp8",),
}


def on_gpu(recipe, *overrides, folder, launcher=(), without=()):
    python(*launcher, "-m", f"recipes.{recipe}", *overrides, "devices=[0]", f"output_dir={folder}")
    result = Result(Path(folder))
    # A broken part is switched off, and the run then learns as well as ever.
    for part, reason in result.summary["fast_path"]["off"].items():
        assert part in without or reason in NO_FAULT.get(part, ()), f"{part} is off: {reason}"
    return result


def on_cpu(recipe, *overrides, folder):
    """In TRL's own way."""
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    python("-m", f"recipes.{recipe}", *overrides, "speed=off", f"output_dir={folder}", env=hidden)
    return Result(Path(folder))


@both_recipes
def test_qlora_learns_in_the_gpus_own_precision(recipe, small_run):
    settings = ["quantization=nf4", "train.learning_rate=3e-3", "train.batch_size=11", "train.max_steps=4"]
    result = on_gpu(recipe, *small_run[recipe], *settings, folder="run")
    assert result.summary["ranks"][0]["device_map"] == {"": 0}
    assert result.losses[-1] < result.losses[0] - 0.05


@both_recipes
def test_evaluate_chat_and_export_take_a_qlora_run(recipe, small_run, gpus):
    result = on_gpu(
        recipe, *small_run[recipe], *PLAIN_SGD, "quantization=nf4", "model.chat_template=llama3", folder="run"
    )
    for devices in range(1, min(2, len(gpus)) + 1):
        printed = python(
            "-m", "recipes.evaluate", "run=run", f"devices={devices}", "max_new_tokens=4", "json=true"
        ).stdout
        loss = json.loads(printed)["metrics"]["loss"]["tuned"]["value"]
        assert loss == pytest.approx(result.summary["eval_after"]["loss"], rel=0.02)
    assert "base:" in python("-m", "recipes.chat", "run=run", "prompt=red", "compare=true", "max_new_tokens=4").stdout
    assert "Checked" in python("-m", "recipes.export", "run=run").stdout


@pytest.mark.parametrize("recipe", ["kto", "distill", "grpo"])
def test_the_other_recipes_match_the_cpu(recipe, unpaired_run):
    overrides = [*unpaired_run[recipe], *PLAIN_SGD, "precision=fp32"]
    of_rows = ("padding-free", "attention by row", "flash attention", "memory-efficient attention", "shared prompts")
    result = on_gpu(recipe, *overrides, folder="gpu", without=of_rows if recipe == "distill" else ())
    assert_same_training(result, on_cpu(recipe, *overrides, folder="cpu"), tolerance=1e-3)


def test_images_match_the_cpu():
    overrides = [*picture_run("idefics3"), *PLAIN_SGD, "precision=fp32"]
    result = on_gpu("sft", *overrides, folder="gpu", without=["shared prompts"])
    assert_same_training(result, on_cpu("sft", *overrides, folder="cpu"), tolerance=1e-3)


def test_tiled_rows_with_offloaded_inputs_match_the_cpu(small_run):
    overrides = [*small_run["sft"], *PLAIN_SGD, "precision=fp32"]
    result = on_gpu("sft", *overrides, *plugin("LongRows"), *plugin("ShortOfMemory"), folder="gpu")
    assert "tiled MLP" in result.summary["fast_path"]["on"]
    assert_same_training(result, on_cpu("sft", *overrides, folder="cpu"), tolerance=1e-3)


@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_predict_gives_the_replies_that_the_cpu_gives(quantization, small_run):
    on_gpu("sft", *small_run["sft"], *PLAIN_SGD, f"quantization={quantization}", "precision=fp32", folder="run")
    command = ["-m", "recipes.predict", "run=run", small_run["sft"][1], "max_new_tokens=6"]
    python(*command, "to=gpu.jsonl")
    python(*command, "to=cpu.jsonl", env={"CUDA_VISIBLE_DEVICES": ""})
    assert Path("gpu.jsonl").read_text() == Path("cpu.jsonl").read_text()


def test_one_rank_under_torchrun_matches_no_launcher(small_run):
    overrides = [*small_run["sft"], *PLAIN_SGD, "precision=fp32"]
    launched = on_gpu("sft", *overrides, folder="launched", launcher=torchrun(1))
    assert_same_training(launched, on_gpu("sft", *overrides, folder="alone"))


def test_a_machine_without_a_compiler_trains_and_says_what_it_lost(small_run, tmp_path):
    overrides = [*small_run["sft"], *PLAIN_SGD, "precision=fp32"]
    slim = {"CC": str(tmp_path / "no-compiler"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    said = python("-m", "recipes.sft", *overrides, "devices=[0]", "output_dir=slim", env=slim).stdout
    assert "Triton cannot run here" in said
    assert_same_training(Result(Path("slim")), on_gpu("sft", *overrides, folder="whole"))


@pytest.mark.parametrize(("recipe", "context"), [("sft", 1), ("dpo", 1), ("sft", 2)])
def test_two_ranks_that_share_a_gpu_match_one(recipe, context, small_run):
    overrides = [*small_run[recipe], *PLAIN_SGD, "quantization=nf4", "precision=fp32"]
    command = [sys.executable, "-m", f"recipes.{recipe}", *overrides, "train.ddp_backend=gloo", "output_dir=two"]
    command.append(f"parallel.context={context}")
    as_nodes = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [subprocess.Popen(command, env=with_tests(as_nodes | {"RANK": rank})) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert_same_training(Result(Path("two")), on_gpu(recipe, *overrides, folder="one"))


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "zero2", "zero3", "split"])
@both_recipes
def test_a_layout_on_every_gpu_matches_one(recipe, layout, small_run, gpus):
    """On one GPU the sharded layouts still go through NCCL and their own loading and saving."""
    if len(gpus) < 2 and layout in ("ddp", "split"):
        pytest.skip("needs two GPUs")
    if layout.startswith("zero") and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    overrides = [*small_run[recipe], *PLAIN_SGD, "precision=fp32"]
    python(
        "-m", f"recipes.{recipe}", *overrides, f"parallel={layout}", f"devices={min(2, len(gpus))}", "output_dir=run"
    )
    assert {"padding-free", "attention by row", "shared prompts"} <= {*Result(Path("run")).summary["fast_path"]["on"]}
    assert_same_training(Result(Path("run")), on_gpu(recipe, *overrides, folder="one"))


@pytest.mark.parametrize("setting", ["quantization=nf4", "parallel.offload=true", "precision=fp16"])
@both_recipes
def test_fsdp_learns_in_16_bits(recipe, setting, small_run):
    settings = ["parallel=fsdp", setting, "train.learning_rate=3e-3", "train.batch_size=11", "train.max_steps=8"]
    result = on_gpu(recipe, *small_run[recipe], *settings, folder="run")
    assert result.losses[-1] < result.losses[0] - 0.05
