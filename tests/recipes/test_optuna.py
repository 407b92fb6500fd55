"""Sweeps by Hydra's real Optuna sweeper."""

import json
from pathlib import Path

import pytest
import yaml

from tests.support import forked
from tests.support.commands import refusal
from tests.support.runs import Result

pytestmark = pytest.mark.processes
STUDY = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_jobs=1", "output_dir=study"]


def results():
    return yaml.safe_load(Path("study/optimization_results.yaml").read_text())


@pytest.mark.parametrize(("recipe", "figure", "best_of"), [("sft", "loss", min), ("dpo", "reward_accuracy", max)])
def test_a_study_outlives_a_failed_trial_and_seeks_the_best_model(small_run, recipe, figure, best_of):
    # The first rate is refused, and the second learns nothing.
    search = ["train.learning_rate=choice(-1.0,0.0,0.01)", "hydra.sweeper.sampler.seed=1", "hydra.sweeper.n_trials=6"]

    done = forked.python("-m", f"recipes.{recipe}", *STUDY, *small_run[recipe], *search, code=2)

    table = done.stdout.partition(" of 6 jobs finished")[2]
    assert [line.split() for line in table.splitlines()].count(["-1.0", "failed"]) == 1
    assert "Traceback" not in done.stderr
    assert Path("study/report.html").is_file()
    scores = [Result(file.parent).summary["eval_after"][figure] for file in Path("study").glob("*/summary.json")]
    assert len(set(scores)) == 2
    assert results()["best_value"] == pytest.approx(best_of(scores))
    assert results()["best_params"] == {"train.learning_rate": 0.01}


@pytest.mark.parametrize("sampler", ["hydra/sweeper/sampler=grid", "hydra.sweeper.n_trials=2"])
def test_a_study_in_which_every_trial_fails_ends_with_their_errors(small_run, sampler):
    done = forked.python("-m", "recipes.sft", *STUDY, sampler, *small_run["sft"], "adapter.r=choice(-1,0)", code=2)
    assert "0 of 2 jobs finished" in done.stdout
    assert "Traceback" not in done.stderr


def test_a_failure_rate_of_the_users_own_is_kept(small_run):
    arguments = [*STUDY, *small_run["sft"], "adapter.r=choice(-1,0)", "hydra.sweeper.max_failure_rate=0.5"]
    assert "0 of 1 jobs finished" in forked.python("-m", "recipes.sft", *arguments, code=2).stdout


def test_a_study_stops_at_a_figure_that_its_runs_lack(small_run):
    arguments = [*STUDY, *small_run["sft"], "train.learning_rate=interval(1e-4,1e-3)", "objective=no_such_figure"]
    assert "objective=max:no_such_figure" in refusal("sft", *arguments)

    done = forked.python("-m", "recipes.sft", *arguments, "hydra.sweeper.direction=maximize", code=2)

    assert "1 of 1 jobs finished" in done.stdout
    assert "the search has stopped" in done.stderr
    assert json.loads(Path("study/sweep.json").read_text())["objective"] == "max:no_such_figure"


@pytest.mark.parametrize(
    ("recipe", "wrong", "right"), [("sft", "maximize", "minimize"), ("dpo", "minimize", "maximize")]
)
def test_a_direction_against_the_objective_is_refused(recipe, wrong, right):
    message = refusal(recipe, *STUDY, f"hydra.sweeper.direction={wrong}")
    assert "would seek the worst model" in message
    assert right in message
