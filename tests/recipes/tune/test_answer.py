"""What a search says of its winner, from run folders that are written by hand."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest

from recipes.core.errors import RunError
from recipes.report.jobs import read_job
from recipes.report.search import SearchRecord
from recipes.run_folder.curve import Curve, write_curve
from recipes.run_folder.objective import parse_objective
from recipes.tune.final import compare_on_test_rows
from tests.support.commands import answer, command
from tests.support.folders import write_run

pytestmark = pytest.mark.quick
LOSSES = [1.0, 1.4, 0.8, 1.1, 1.3, 0.9]
NOISE = [0.02, -0.01, 0.0, 0.01, -0.03, 0.02]
SETTINGS = [{"train.learning_rate": rate, "adapter.r": "16"} for rate in ("0.0003", "0.001", "0.003")]


def prepared(rows=6, digest="rows"):
    data = SimpleNamespace(digest=digest, prompts=SimpleNamespace(held_out=numpy.arange(rows)))
    return SimpleNamespace(data=data, config=SimpleNamespace(train=SimpleNamespace(batch_size=4)))


def final_run(name, losses=LOSSES, *, failed=False, step=60, **scores):
    verdict = {"kind": "diverged", "failed": True} if failed else None
    write_run(name, scores={"loss": numpy.mean(losses), **scores}, verdict=verdict)
    summary = Path(name, "summary.json")
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"model_step": step}))
    write_curve(Path(name), Curve(weights=[1.0] * len(losses), sums={step: losses}))
    return read_job(Path(), Path(name))


def compared(winner, default, objective="loss", rows=6):
    return compare_on_test_rows(prepared(rows), parse_objective(objective, "loss"), winner, default)


def record(**fields):
    trials = [{"round": 1, "settings": settings, "name": f"trials/t{at}"} for at, settings in enumerate(SETTINGS)]
    known = {"fingerprint": "f", "objective": "min:loss", "validation_rows": 6, "trials": trials}
    return SearchRecord(**known, start=SETTINGS[0], default=SETTINGS[1], **fields)


@pytest.mark.parametrize(
    ("shift", "outcome", "headline"),
    [(-0.1, "better", "beat the default"), (0.1, "worse", "lost to the default"), (0, "within_noise", "not clearly")],
)
def test_the_answer_goes_by_the_paired_interval(shift, outcome, headline):
    from scipy import stats

    losses = list(numpy.add(LOSSES, NOISE) + shift)
    test = compared(final_run("best", losses), final_run("default"))
    assert [test.low, test.high] == pytest.approx(stats.ttest_rel(losses, LOSSES).confidence_interval(), abs=1e-4)
    assert test.outcome == outcome
    assert headline in record(winner=SETTINGS[0], test=test).headline


def test_two_reward_accuracies_get_newcombes_interval():
    """The expected end is his formula, on the Wilson intervals of scipy."""
    from scipy import stats

    high, low = (stats.binomtest(hits, 100).proportion_ci(method="wilson") for hits in (80, 60))
    winner, default = final_run("best", reward_accuracy=0.8), final_run("default", reward_accuracy=0.6)
    test = compared(winner, default, "reward_accuracy", rows=100)
    assert test.low == pytest.approx(0.2 - numpy.hypot(0.8 - high.low, low.high - 0.6))
    assert (test.outcome, test.before) == ("better", 0.5)


def test_a_figure_without_an_interval_claims_no_win():
    winner, default = final_run("best", token_accuracy=0.9), final_run("default", token_accuracy=0.1)
    assert compared(winner, default, "token_accuracy").outcome == "unknown"


def test_a_run_that_failed_has_lost():
    good, bad = final_run("good"), final_run("bad", failed=True)
    assert compared(good, bad).outcome == "default_failed"
    assert compared(bad, good).outcome == "winner_failed"
    assert compared(good, good).outcome == "default_won"


def test_it_says_when_the_test_rows_chose_a_checkpoint():
    test = compared(final_run("best"), final_run("default", step=30))
    assert "chose the checkpoint of the run in default/" in " ".join(record(winner=SETTINGS[1], test=test).sentences)


def test_runs_on_rows_that_have_changed_are_not_compared():
    with pytest.raises(RunError, match="the rows changed during the search"):
        compare_on_test_rows(prepared(digest="other"), parse_objective("loss", "loss"), final_run("best"), None)


def test_it_says_what_the_budget_left_open():
    at_the_edge, inside = (" ".join(record(winner=settings).sentences) for settings in (SETTINGS[2], SETTINGS[1]))
    assert "the highest that was tried" in at_the_edge
    assert "that was tried" not in inside
    assert "no trial for another adapter.r" in inside


@pytest.fixture
def search_folder():
    for at, settings in enumerate(SETTINGS):
        write_run(f"s/trials/t{at}", scores={"loss": 2.0 - at}, swept=settings)
    write_run("s/best", scores={"loss": 0.0})
    Path("s/sweep.json").write_text('{"objective": "min:loss"}')
    Path("s/tune.json").write_text(record(winner=SETTINGS[2]).model_dump_json())


@pytest.mark.usefixtures("search_folder")
def test_the_report_keeps_the_answer_without_the_trials_folders():
    shutil.rmtree("s/trials")
    assert "The winner on 6 validation rows is train.learning_rate=0.003" in command("report", "run=s")[0]


@pytest.mark.usefixtures("search_folder")
def test_a_record_that_points_outside_its_folder_counts_as_damaged():
    file = Path("s/tune.json")
    file.write_text(file.read_text().replace("trials/t0", "trials/../../elsewhere"))
    result = answer("report", "run=s")
    assert "search" not in result
    assert "tune.json cannot be read" in result["warnings"][0]
