"""`fresh=true` in a named folder, and what a finished run leaves on the disk."""

import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from recipes import UserError
from tests.support.commands import answer
from tests.support.runs import Result, assert_same_training, copy_as_unfinished, train_here

pytestmark = pytest.mark.quick
STEPS = ["train.learning_rate=1e-3", "train.max_steps=2", "train.save_steps=1"]


def losses(run):
    """Return the held-out losses that `evaluate` finds for a run's starting model and for its result."""
    found = answer("evaluate", f"run={run}", "generate=0")["metrics"]["loss"]
    return [found[side]["value"] for side in ("base", "tuned")]


def own_losses(run):
    """Return the same two losses as the run's summary has them, for comparing with a tolerance."""
    return pytest.approx([run.summary[side]["loss"] for side in ("eval_before", "eval_after")], abs=1e-5)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("first", "second"), [("lora", "lora"), ("none", "lora"), ("none", "none")])
def test_the_old_run_moves_aside_and_those_that_continue_it_keep_working(small_run, first, second):
    settings = [*small_run["sft"], *STEPS, f"adapter={first}", "output_dir=run"]
    old = train_here("sft", *settings).weights
    later = train_here(
        "sft", *settings, "model.name=run", f"adapter={second}", "output_dir=later", "keep_optimizer=true"
    )
    copy_as_unfinished("later", "unfinished", without="checkpoint-2")
    for seed in (1, 2):
        new = train_here("sft", *settings, f"train.seed={seed}", "fresh=true")
        assert new.folder.name == "run"
    torch.testing.assert_close(Result(Path("run.old-1")).weights, old, atol=0, rtol=0)
    assert Result(Path("run.old-2")).summary["status"] == "finished"

    assert losses("later") == own_losses(later)
    answer("export", "run=later")
    assert_same_training(train_here("sft", "resume=unfinished"), later, 1e-6)
    third = train_here("sft", *small_run["sft"], "model.name=later", "train.max_steps=1")
    assert third.summary["eval_before"]["loss"] == pytest.approx(later.summary["eval_after"]["loss"], abs=1e-5)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_a_run_may_take_the_place_of_the_one_that_it_continues(small_run, adapter):
    settings = [*small_run["sft"], *STEPS, f"adapter={adapter}", "output_dir=run"]
    ended_at = train_here("sft", *settings).summary["eval_after"]["loss"]
    new = train_here("sft", *settings, "model.name=run", "fresh=true")
    assert new.summary["eval_before"]["loss"] == pytest.approx(ended_at, abs=1e-5)
    assert losses("run") == own_losses(new)


def test_nothing_moves_for_a_mistake_a_running_run_or_other_files(small_run):
    settings = [*small_run["sft"], *STEPS, "output_dir=run"]
    summary = train_here("sft", *settings).summary
    with pytest.raises(UserError, match="which the model lacks"):
        train_here("sft", *settings, "fresh=true", "adapter.target_modules=[nothing]")
    with FileLock("run/.lock"), pytest.raises(UserError, match="another process"):
        train_here("sft", *settings, "fresh=true")
    with pytest.raises(UserError, match="not a run's folder"):
        train_here("sft", *settings, "fresh=true", "output_dir=run/logs")
    assert [path.name for path in Path().iterdir()] == ["run"]
    assert Result(Path("run")).summary == summary


def test_a_finished_run_keeps_no_optimizer_and_a_lost_model_is_still_written_again(small_run, capsys):
    run = train_here("sft", *small_run["sft"], *STEPS, "output_dir=run")
    assert not list(Path("run").rglob("optimizer.pt"))
    assert answer("evaluate", "run=run", "checkpoint=1", "generate=0")["step"] == 1
    weights = run.weights
    shutil.rmtree("run/model")
    torch.testing.assert_close(train_here("sft", "resume=run").weights, weights, atol=0, rtol=0)
    assert "Continuing from run/checkpoints/checkpoint-2" in capsys.readouterr().out
