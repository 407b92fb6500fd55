"""Ranks, launchers, micro-batches and speed change how a run is computed, never what it computes."""

from pathlib import Path

import pytest

from tests.support import forked
from tests.support.runs import PLAIN_SGD, Result, assert_same_training, free_port, python, torchrun, train_here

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
