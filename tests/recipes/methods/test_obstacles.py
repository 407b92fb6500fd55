"""GRPO's verdict names what kept it from learning, and its next command addresses that."""

import shlex
from pathlib import Path

import pytest

from recipes.config.recipes import find_recipe
from recipes.run_folder.commands import command_on_run
from tests.support.commands import answer, command
from tests.support.runs import Result, train_here
from tests.support.tiny import EXAMPLES, write_rows

BRIEFLY = ["train.max_steps=2", "train.num_generations=2", "train.batch_size=2"]


def arguments_of(line):
    return shlex.split(line)[3:]


def followed(line):
    command("grpo", *arguments_of(line), "output_dir=next")
    return Result(Path("next"))


@pytest.fixture
def on_rows(tiny_model):
    return [f"model.name={tiny_model}", f"dataset.path={write_rows(Path('rows.jsonl'), EXAMPLES)}", *BRIEFLY]


@pytest.fixture
def on_replies_that_end(on_rows, tiny_model):
    """Start from a run that has learnt to answer `cat` and stop."""
    rows = write_rows(Path("cats.jsonl"), [row | {"completion": "cat"} for row in EXAMPLES])
    settings = ["adapter=none", "train.max_steps=30", "train.learning_rate=1e-2", "dataset.eval_fraction=0"]
    start = train_here("sft", f"model.name={tiny_model}", f"dataset.path={rows}", *settings, "output_dir=start")
    return [*on_rows[1:], f"model.name={start.folder}", "train.max_completion_length=8", "train.temperature=0.5"]


def test_cut_replies_are_named_and_the_next_run_may_write_more(on_rows):
    cut = train_here("grpo", *on_rows, "rewards=[length:1]", "train.max_completion_length=2")
    verdict = cut.summary["verdict"]
    assert "100% of the replies were cut at 2 tokens, and a cut reply teaches nothing" in verdict["text"]

    assert 2 < followed(verdict["next"]).metrics[1]["completions/mean_length"] <= 8


def test_replies_that_fill_the_model_are_learnt_from_as_they_are(on_rows):
    settings = ["rewards=[length:1]", "train.max_completion_length=100000", "train.top_k=1", "train.max_steps=1"]
    verdict = train_here("grpo", *on_rows, *settings, "dataset.eval_fraction=0").summary["verdict"]
    assert verdict["next"].endswith("train.mask_truncated_completions=false")
    assert "no positions for longer replies" in verdict["notes"][0]


def test_a_reward_that_is_never_earned_is_named_and_the_next_run_samples_more(on_replies_that_end):
    verdict = train_here("grpo", *on_replies_that_end, "rewards=[valid_json]").summary["verdict"]
    assert "100% of the groups had no signal" in verdict["text"]
    assert "begin from an SFT run" in verdict["notes"][0]
    assert arguments_of(verdict["next"])[1:] == ["train.num_generations=4", "train.temperature=1.0"]
    assert followed(verdict["next"]).summary["status"] == "finished"


def test_a_reward_that_is_always_earned_is_not_told_to_sample_more(on_replies_that_end):
    verdict = train_here("grpo", *on_replies_that_end, "rewards=[length:8]").summary["verdict"]
    assert "the model already earns 1 of at most 1" in verdict["text"]
    assert verdict["next"].endswith("compare=true")


def test_the_suggested_evaluation_has_the_users_own_reward(on_rows):
    Path("mine.py").write_text("def mine(completions, **_):\n    return [len(text) for text in completions]")
    folder = train_here("grpo", *on_rows, "rewards=[mine.py]", "train.max_completion_length=2").folder
    line = command_on_run("evaluate", find_recipe("grpo"), folder)
    assert "rewards/mine" in answer("evaluate", *arguments_of(line))["metrics"]
