"""fp16 with real values: torch's autocast and loss scaler for the CPU."""

import json
import math
from pathlib import Path

import pytest
import torch

from tests.support import forked
from tests.support.runs import PLAIN_SGD, Result, assert_same_training, copy_as_unfinished, plugin, torchrun, train_here

FP16 = ["precision=fp16", "force=true"]
EVERY_STEP = ["train.save_steps=1", "train.save_total_limit=9", "train.eval_strategy=steps", "train.eval_steps=1"]


def overflows(result):
    return [
        step["step"] for step in result.metrics if "loss" in step and not math.isfinite(step["grad_norm"] or math.nan)
    ]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("recipe", "setting"), [("sft", "quantization=none"), ("sft", "adapter=none"), ("dpo", "adapter=lora")]
)
def test_it_learns_what_fp32_does(recipe, setting, small_run):
    run = [*small_run[recipe], *PLAIN_SGD, setting]
    half, exact = train_here(recipe, *run, *FP16, *plugin("LossScale", power=10)), train_here(recipe, *run)
    assert half.losses != exact.losses
    assert half.losses == pytest.approx(exact.losses, abs=5e-3)
    torch.testing.assert_close(half.weights, exact.weights, atol=1e-3, rtol=0)


def test_an_overflow_keeps_its_checkpoint_and_evaluation(small_run):
    run = [
        *small_run["sft"],
        *FP16,
        *EVERY_STEP,
        "train.max_steps=8",
        "train.learning_rate=1e-2",
        "keep_optimizer=true",
        *plugin("LossScale", power=20),
    ]
    whole = train_here("sft", *run, "output_dir=whole")
    assert overflows(whole)[:2] == [1, 2]
    assert [step["step"] for step in whole.metrics if "eval_loss" in step] == list(range(9))
    assert len(list(Path("whole").glob("checkpoints/checkpoint-*"))) == 8
    assert whole.summary["eval_after"]["loss"] < whole.summary["eval_before"]["loss"]

    copy_as_unfinished("whole", "broken", without="checkpoint-[3-8]")
    assert_same_training(train_here("sft", *run, "output_dir=broken"), whole, tolerance=1e-6)


def test_losses_that_stay_infinite_displace_no_checkpoint(small_run):
    Path("mishap").write_text("nan stepping 2 3 4")
    train_here("sft", *small_run["sft"], *FP16, *EVERY_STEP, *plugin("Mishap"), "train.max_steps=5", "output_dir=run")
    assert sorted(one.name[-1] for one in Path("run").glob("checkpoints/checkpoint-*")) == ["1", "2", "5"]


@pytest.mark.slow
@pytest.mark.processes
def test_all_ranks_skip_a_step_that_overflows(small_run):
    run = [
        *small_run["sft"],
        *FP16,
        *EVERY_STEP,
        "train.max_steps=8",
        "train.learning_rate=1e-2",
        *plugin("LossScale", power=20),
    ]
    layouts = {
        "ddp": ["parallel=ddp"],
        "fsdp": ["parallel=fsdp"],
        "fsdp-full": ["parallel=fsdp", "adapter=none", "train.learning_rate=1e-3"],
    }
    jobs = [["sft", *run, *settings, f"output_dir={name}"] for name, settings in layouts.items()]
    forked.python(*torchrun(2), "-m", "tests.support.many_runs", json.dumps(jobs))
    for result in (Result(Path(name)) for name in layouts):
        scores = [step["eval_loss"] for step in result.metrics]
        assert overflows(result)[0] == 1
        assert all(scores[step] == scores[step - 1] for step in overflows(result))
        assert scores[-1] < scores[0]
