"""Ranks, launchers, micro-batches and speed change how a run is computed, never what it computes."""

from pathlib import Path

import pytest

from tests.support import forked
from tests.support.runs import (
    PLAIN_SGD,
    Result,
    assert_same_training,
    free_port,
    plugin,
    python,
    reference,
    torchrun,
    train_here,
)

SETTINGS = [*PLAIN_SGD, "train.num_train_epochs=2"]


def two_ranks(launcher, recipe):
    port, module = free_port(), ["-m", f"recipes.{recipe}"]
    Path("accelerate.yaml").write_text(
        f"distributed_type: MULTI_GPU\nnum_processes: 2\nmain_process_ip: 127.0.0.1\nmain_process_port: {port}\n"
    )
    accelerate = ["-m", "accelerate.commands.launch"]
    flags = f"--multi_gpu --num_processes 2 --num_machines 1 --main_process_ip 127.0.0.1 --main_process_port {port}"
    return {
        "recipe": [*module, "parallel=ddp", "devices=2"],
        "accelerate": [*accelerate, *flags.split(), *module],
        "accelerate_config": [*accelerate, "--config_file", "accelerate.yaml", *module],
        "torchrun": [*torchrun(2), *module],
    }[launcher]


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize(
    ("launcher", "recipe", "setting"),
    [
        ("recipe", "sft", "quantization=none"),
        ("recipe", "dpo", "quantization=nf4"),
        ("accelerate", "sft", "quantization=nf4"),
        ("accelerate_config", "dpo", "quantization=none"),
        ("torchrun", "sft", "adapter=none"),
        ("torchrun", "dpo", "train.precompute_ref_log_probs=true"),
    ],
)
def test_two_ranks_match_one(launcher, recipe, setting, small_run):
    overrides = [*small_run[recipe], *SETTINGS, setting]
    start = python if (launcher, recipe) == ("recipe", "sft") else forked.python  # new interpreters take 20 s
    done = start(*two_ranks(launcher, recipe), *overrides, "train.micro_batch_size=1")

    (folder,) = Path("runs").iterdir()
    two = Result(folder)
    assert_same_training(two, train_here(recipe, *overrides, "output_dir=one"))
    assert (two.summary["parallel"], two.summary["world_size"], two.summary["steps"]) == ("ddp", 2, 6)
    assert [(rank["rank"], rank["device_map"]) for rank in two.summary["ranks"]] == [(0, {"": "cpu"}), (1, {"": "cpu"})]
    assert (folder / "logs" / "rank1.log").exists()
    assert done.stdout.count("Held-out loss") == done.stdout.count("Tunewright") == 1


def one_rank(launcher):
    """What comes before `-m recipes.NAME`, and the environment."""
    accelerate = ["-m", "accelerate.commands.launch", "--num_processes=1"]
    group = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    slurm = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "1"}
    return {
        "torchrun": (torchrun(1), {}),
        "accelerate": (accelerate, {}),
        "accelerate_fsdp": ([*accelerate, "--use_fsdp", f"--main_process_port={free_port()}"], {}),
        "variables": ([], group),
        "srun": ([], slurm),
    }[launcher]


@pytest.mark.slow_after(1)
@pytest.mark.processes
@pytest.mark.parametrize(
    ("launcher", "recipe", "asked", "layout"),
    [
        ("torchrun", "sft", "auto", "single"),
        ("torchrun", "dpo", "ddp", "single"),
        ("torchrun", "sft", "fsdp", "fsdp"),
        ("accelerate", "dpo", "auto", "single"),
        ("accelerate_fsdp", "sft", "auto", "fsdp"),
        ("variables", "sft", "auto", "single"),
        ("srun", "sft", "auto", "single"),
    ],
)
def test_one_rank_under_a_launcher_matches_no_launcher(launcher, recipe, asked, layout, small_run):
    overrides, (start, environment) = [*small_run[recipe], *PLAIN_SGD], one_rank(launcher)
    forked.python(*start, "-m", f"recipes.{recipe}", *overrides, f"parallel={asked}", "output_dir=one", env=environment)
    launched = Result(Path("one"))
    assert (launched.summary["parallel"], launched.summary["world_size"]) == (layout, 1)
    assert_same_training(launched, reference(recipe, *overrides))


@pytest.mark.slow_after(1)
@pytest.mark.processes
@pytest.mark.parametrize("asker", ["train.torch_compile", "accelerate's dynamo_backend"])
def test_compiling_gives_way_to_the_fast_path(asker, small_run):
    overrides = [*small_run["dpo"], *PLAIN_SGD]
    if asker == "train.torch_compile":
        command = ["-m", "recipes.dpo", "train.torch_compile=true"]
    else:
        command = [*one_rank("accelerate")[0], "--dynamo_backend=inductor", "-m", "recipes.dpo"]
    assert f"{asker} gives way to the fast path" in forked.python(*command, *overrides, "output_dir=run").stdout
    assert "fused LoRA" in Result(Path("run")).summary["fast_path"]["on"]
    assert_same_training(Result(Path("run")), reference("dpo", *overrides))


@pytest.mark.slow
@pytest.mark.processes
def test_without_the_fast_path_the_model_is_compiled(small_run):
    overrides = [*small_run["sft"], *PLAIN_SGD]
    compiling = ["speed=off", "train.torch_compile_backend=eager", *plugin("CountGraphs")]
    forked.python(*torchrun(1), "-m", "recipes.sft", *overrides, *compiling, "output_dir=run")
    assert int(Path("run/graphs").read_text()) > 0
    assert_same_training(Result(Path("run")), reference("sft", *overrides))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("quantization", ["none", "nf4"])
@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_micro_batches_speed_and_checkpointing_do_not_change_the_result(recipe, quantization, small_run):
    overrides = [*small_run[recipe], *SETTINGS, f"quantization={quantization}", "fresh=true"]
    whole = train_here(recipe, *overrides)
    for way in (
        "train.micro_batch_size=1",
        "train.micro_batch_size=3",
        "speed=off",
        "train.activation_checkpointing=false",
    ):
        other = train_here(recipe, *overrides, way)
        assert other.folder != whole.folder
        assert_same_training(other, whole)


def test_packed_rows_keep_their_reply_masks_and_stay_apart(small_run):
    one_step = [*small_run["sft"], *PLAIN_SGD, "train.batch_size=11", "dataset.max_length=96"]
    packed = train_here("sft", *one_step, "train.packing=true")
    assert 1 < packed.summary["data"]["train_rows"] < 11
    assert_same_training(packed, train_here("sft", *one_step))
