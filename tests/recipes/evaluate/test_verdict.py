"""The curve, the weights that are kept, drift, and the verdict that closes a run."""

import math
import random
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from recipes.evaluate.duplicates import near_duplicates
from recipes.evaluate.history import TrainingHistory
from recipes.evaluate.verdict import judge
from recipes.run_folder.curve import Curve
from tests.support.commands import answer, command
from tests.support.runs import PLAIN_SGD, assert_same_training, train_here
from tests.support.tiny import WORDS, write_rows


def history(held_out, training=(1.0, 0.5), *, noise=0.01, groups=12, seed=0):
    """Losses at even steps of a run of 100, under a cosine schedule."""
    draw, steps = random.Random(seed), [100 * at // (len(held_out) - 1) for at in range(len(held_out))]
    sums = {step: [draw.gauss(loss, noise) for _ in range(groups)] for step, loss in zip(steps, held_out, strict=True)}
    first, last = training
    log = [
        {"step": step, "loss": first + (last - first) * step / 100, "learning_rate": 1 + math.cos(math.pi * step / 101)}
        for step in range(1, 101)
    ]
    return TrainingHistory(Curve(weights=[1.0] * groups, sums=sums), range(groups), log, 100, groups, 1.0)


@pytest.mark.parametrize(
    ("run", "kind", "best"),
    [
        (history([1.0, 0.6, 0.52, 0.5, 0.5]), "learnt", None),
        (history([1.0, 0.5]), "learnt", None),
        (history([1.0, 0.76, 0.59, 0.51, 0.5]), "still_learning", None),
        (history([1.0, 0.6, 0.5, 0.7, 0.8]), "overfitted", 50),
        (history([1.0, 1.5, 4.0]), "overfitted", 0),
        (history([1.0, 1.5, 4.0], (1.0, 1.0)), "unclear", 0),
        (history([1.0, 0.99], noise=1e-4), "unclear", None),
        (history([1.0, 0.5], groups=2, noise=1e-4), "unclear", None),
        (history([1.0, 9.0, 6.0], (1.0, 6.0)), "diverged", 0),
        (history([3.0, 1.0, 1.3], (0.5, 1.3)), "unstable", 50),
        (history([1.0, 0.5, math.nan]), "diverged", 50),
        (history([1.0, 0.8], noise=0.3, groups=3), "unclear", None),
        (history([1.0, 0.1], groups=1), "unclear", None),
    ],
)
def test_a_curve_gets_its_verdict(run, kind, best):
    assert (judge(run).kind, next(iter(run.better_steps()), None)) == (kind, best)


def test_a_flat_curves_luckiest_point_is_seldom_taken_for_overfitting():
    kinds = [judge(history([1.0, *[0.5] * 10], noise=0.03, seed=seed)).kind for seed in range(200)]
    assert kinds.count("learnt") >= 180


def test_few_rows_show_a_large_change_and_are_too_few_for_a_small_one():
    assert judge(history([1.0, 0.5], noise=0.1, groups=8)).kind == "learnt"
    assert "to tell a change of this size from noise" in judge(history([1.0, 0.99], noise=0.1, groups=12)).text


@pytest.mark.parametrize(("right", "is_told_of_misses"), [(2, True), (27, False)])
def test_a_run_on_exact_replies_is_told_how_many_are_right(right, is_told_of_misses):
    run = history([1.0, 0.5], groups=30)
    run.curve.rows = [1] * 30
    run.curve.exact_matches = {0: [0] * 30, 100: [1] * right + [0] * (30 - right)}
    text = judge(replace(run, has_exact_replies=True)).text
    assert f"exact match from 0% to {right / 30:.0%}" in text
    assert ("still not exactly right" in text) == is_told_of_misses
    assert ("exact" in judge(run).text) == (not is_told_of_misses)  # free text is seldom exact, and need not be


def test_a_near_duplicate_is_found_under_a_template_that_all_rows_share():
    draw, template = random.Random(0), list(range(1000, 1100))
    train = [template + draw.choices(range(500), k=30) for _ in range(100)]
    held_out = [template + draw.choices(range(500), k=30), [*train[7][:115], 999, *train[7][116:]]]
    assert near_duplicates(held_out, train) == ([1], 100)


def follow(line):
    _, _, module, *arguments = shlex.split(line)
    return command(module.removeprefix("recipes."), *arguments)[0]


def test_the_curve_changes_neither_the_steps_nor_the_folders_name(noise):
    settings = [*noise, "train.max_steps=12", "adapter.dropout=0.2"]
    with_curve = train_here("sft", *settings)
    without = train_here("sft", *settings, "curve_points=0", "fresh=true")
    assert without.folder.name == f"{with_curve.folder.name}-2"
    assert [sum("eval_loss" in entry for entry in one.metrics) > 2 for one in (with_curve, without)] == [True, False]
    assert with_curve.losses == without.losses
    torch.testing.assert_close(with_curve.weights, without.weights, atol=0, rtol=0)
    assert not list(with_curve.folder.glob("checkpoints/best-*"))


def test_the_closing_lines_say_which_step_the_best_model_is_of(noise, capsys):
    best = ["train.load_best_model_at_end=true", "train.eval_strategy=steps", "train.eval_steps=6"]
    result = train_here("sft", *noise, *best, "adapter=none", "train.max_steps=48", "train.learning_rate=1e-2")
    curve = {entry["step"]: entry["eval_loss"] for entry in result.metrics if "eval_loss" in entry}
    assert result.summary["model_step"] == min(curve, key=curve.get) < 48
    assert f"weights of step {result.summary['model_step']}, the best" in capsys.readouterr().out
    last = answer("evaluate", f"run={result.folder}", "checkpoint=last", "generate=0")
    assert last["metrics"]["loss"]["tuned"]["value"] == pytest.approx(curve[48], abs=1e-4)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("settings", "kind", "changed"),
    [
        (["train.max_steps=4", "train.learning_rate=2e-3"], "still_learning", "max_steps=12"),
        (["train.max_steps=1", "dataset.eval_fraction=0"], "unclear", "compare=true"),
    ],
)
def test_the_next_command_works(noise, settings, kind, changed):
    verdict = train_here("sft", *noise, *settings).summary["verdict"]
    assert verdict["kind"] == kind
    assert changed in verdict["next"]
    if kind != "unclear":
        assert "Held-out loss" in follow(verdict["next"])
        assert len(list(Path("runs").iterdir())) == 2


def test_a_small_file_with_repeats_is_told_of_both(tiny_model):
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS, k=30)) for _ in range(30)]
    rows = write_rows(
        Path("rows.jsonl"), [{"prompt": text + end, "completion": "cat"} for text in texts for end in ".!"]
    )
    settings = [f"model.name={tiny_model}", f"dataset.path={rows}", "dataset.eval_rows=3", "train.max_steps=1"]
    verdict = train_here("sft", *settings).summary["verdict"]
    repeats, share = verdict["notes"]
    assert "3 of 3 held-out rows nearly repeat a training row" in repeats
    assert "rows.jsonl, line" in repeats
    assert share.endswith("dataset.eval_rows=12")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_drift_rises_with_the_rate_and_retain_holds_it_down(small_run, recipe):
    def drift(*settings):
        return train_here(recipe, *small_run[recipe], "train.max_steps=16", *settings).summary["drift"]

    still, gentle, strong = (drift(f"train.learning_rate={rate}") for rate in (0, 2e-4, 3e-3))
    assert pytest.approx(still, abs=1e-6) == 0
    assert 0 < gentle < strong
    assert drift("train.learning_rate=3e-3", "train.retain=0.9") < strong / 2


def test_retain_does_not_depend_on_the_micro_batch(small_run):
    settings = [*small_run["sft"], *PLAIN_SGD, "train.retain=0.6"]
    whole, parts = (train_here("sft", *settings, *more) for more in ([], ["train.micro_batch_size=1", "fresh=true"]))
    assert_same_training(whole, parts)
