"""Objectives, ties and groups of seeds, as `report` gives them for a sweep's folder."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from recipes.report.__main__ import main
from recipes.run_folder.curve import Curve, write_curve
from recipes.run_folder.folder import read_summary
from recipes.run_folder.objective import parse_objective
from tests.support.folders import logged, write_run

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def sweep_folder():
    Path("sweep").mkdir()
    Path("sweep/multirun.yaml").touch()


@pytest.fixture
def report(capsys):
    """Return a function that reports on the sweep, and returns the JSON and the words that were printed."""

    def run(*arguments):
        assert main(["run=sweep", "json=true", *arguments]) == 0
        printed = capsys.readouterr()
        return json.loads(printed.out), " ".join(printed.err.split())

    return run


def write_job(name, scores, recipe="sft", *, swept=None, **more):
    return write_run(f"sweep/{name}", recipe, scores=scores, swept=swept or {"name": name}, **more)


def chart_titles():
    data = Path("sweep/report.html").read_text().partition('id="chart-data">')[2].partition("</script>")[0]
    return [chart["title"] for chart in json.loads(data)]


def order(facts):
    return [job["settings"]["name"] for job in facts["jobs"]]


def test_the_objective_is_the_one_asked_for_or_the_sweeps_or_the_recipes(report):
    for name, loss, own in (("a", 1.0, 0.5), ("b", 2.0, 0.7), ("c", 3.0, 0.2)):
        write_job(name, {"loss": loss, "f1": own}, metrics=[{"step": 1, "loss": 3.0, "eval_f1": own}])
    assert order(report()[0]) == ["a", "b", "c"]

    Path("sweep/sweep.json").write_text('{"format_version": 1, "objective": "max:f1"}')
    facts, printed = report()
    assert (facts["metric"], facts["higher_is_better"], order(facts)) == ("f1", True, ["b", "a", "c"])
    assert "f1 (higher is better)" in printed
    assert chart_titles()[0] == "Held-out f1"
    assert order(report("objective=f1")[0]) == ["b", "a", "c"]
    assert order(report("objective=min:f1")[0]) == ["c", "a", "b"]
    assert order(report("objective=auto")[0]) == ["a", "b", "c"]

    Path("sweep/sweep.json").write_text("{")
    facts, _ = report()
    assert facts["metric"] == "loss"
    assert facts["warnings"][0].startswith("sweep.json cannot be read")


def test_exact_match_is_that_of_the_weights_that_were_kept(report):
    folder = write_job("a", {"loss": 1.0})
    write_curve(folder, Curve(rows=[2, 2], exact_matches={0: [0, 0], 30: [2, 1], 60: [1, 0]}))
    summary = json.loads((folder / "summary.json").read_text())
    (folder / "summary.json").write_text(json.dumps(summary | {"model_step": 30}))

    assert report("objective=exact_match")[0]["jobs"][0]["score"] == 0.75
    assert chart_titles()[0] == "Held-out exact match"
    returned = [
        parse_objective(name, "loss").score_for_sweeper(read_summary(folder))
        for name in ("exact_match", "tokens_per_second", "peak_memory_gib", "drift")
    ]
    assert returned == [0.75, 4321.0, 7.25, None]


def test_accuracy_names_exact_match_unless_it_has_a_direction_as_a_plugins_score_does():
    assert parse_objective("accuracy", "loss").name == "exact_match"
    assert parse_objective("max:accuracy", "loss").name == "accuracy"


def test_a_figure_that_no_job_has_is_answered_with_a_command_that_works(report):
    write_job("a", {"loss": 2.0, "f1": 0.5})
    write_job("b", {"loss": 1.0, "f1": 0.4})

    (warning,) = report("objective=max:f2")[0]["warnings"]

    assert "no finished job has the figure f2" in warning
    assert "The jobs have loss, f1, tokens_per_second, peak_memory_gib." in warning
    assert order(report(*shlex.split(warning.rpartition(": ")[2])[-2:])[0]) == ["b", "a"]


def test_equal_accuracies_are_ordered_by_the_margin_over_beta(report):
    for name, beta, accuracy, margin in (("a", 0.5, 1.0, 2.0), ("b", 0.1, 1.0, 1.0), ("c", 0.1, 0.9, 5.0)):
        scores = {"loss": 0.5, "reward_accuracy": accuracy, "reward_margin": margin}
        write_job(name, scores, "dpo", settings={"train": {"seed": 1, "beta": beta}})

    facts, printed = report()

    assert order(facts) == ["b", "a", "c"]
    assert [(job["place"], job["tie_break"]) for job in facts["jobs"]] == [(1, 10.0), (2, 4.0), (3, None)]
    assert "ties: margin / beta" in printed
    assert "differ in train.beta" in report("objective=reward_margin")[0]["warnings"][0]


def test_an_accuracy_on_margins_near_zero_is_ranked_and_shown_as_chance(report):
    jobs = (("good", 0.75, 1.0), ("idle", 0.875, 0.001), ("even", 0.5, -1.0), ("wrecked", 0.125, -9.0))
    for name, accuracy, margin in jobs:
        scores = {"loss": 0.5, "reward_accuracy": accuracy, "reward_margin": margin}
        write_job(name, scores, "dpo", verdict={"margins_near_zero": name == "idle"})

    facts, printed = report()

    assert "1 good 75.0% 2 even 50.0% 3 idle 50.0% near zero 4 wrecked 12.5%" in printed
    assert '<td class="number">near zero</td>' in Path("sweep/report.html").read_text()
    assert [job["score"] for job in facts["jobs"]] == [0.75, 0.5, 0.875, 0.125]
    assert [job["margins_near_zero"] for job in facts["jobs"]] == [False, False, True, False]


def test_a_sweep_of_sampled_replies_shows_the_reward_and_not_the_loss(report):
    entries = [entry | {"reward": 0.5, "eval_reward": 0.5} for entry in logged(5)]
    write_job("a", {"loss": -0.5, "reward": 0.5}, "grpo", metrics=entries, settings={"rewards": ["length:4"]})
    report()
    assert chart_titles() == ["Reward", "Held-out reward", "Learning rate", "Gradient norm"]


def write_seeded_sweep(extra=lambda number, seed: {}, rows=lambda seed: "same"):
    """Sweep two rates and a variable `seed` of the user's. `extra` gives more settings, from the job's number."""
    cells = [(rate, seed) for rate in (0.1, 0.2) for seed in (1, 2, 3)]
    for number, (rate, seed) in enumerate(cells):
        train = {"learning_rate": rate, "seed": seed, "run_name": f"job-{number}"}
        loss = 10 * rate + seed / 10 + (number % 2) / 100
        swept = {"train.learning_rate": str(rate), "seed": str(seed)}
        settings = {"train": train} | extra(number, seed)
        write_job(f"{rate}/{seed}", {"loss": loss}, swept=swept, settings=settings, rows=rows(seed))


def test_jobs_that_differ_only_in_their_seed_are_ranked_as_a_group(report):
    write_seeded_sweep()
    Path("sweep/0.1/2/report.html").touch()
    failure = {"settings": {"train.learning_rate": "0.2", "seed": "4"}, "error": "no luck"}
    Path("sweep/failures.json").write_text(json.dumps({"failures": [failure]}))

    facts, printed = report()

    first, second = facts["groups"]
    assert (first["place"], first["settings"], first["seeds"]) == (1, {"train.learning_rate": "0.1"}, [1, 2, 3])
    assert [first["low"], first["mean"], first["high"]] == pytest.approx([0.9545, 1.2033, 1.4522], abs=1e-4)
    assert (second["seeds"], second["jobs_without_score"]) == ([1, 2, 3], 1)
    assert [(effect["key"], effect["verdict"]) for effect in facts["effects"]] == [("train.learning_rate", "matters")]
    assert facts["best"]["verdict"] == "ahead"
    assert "3 of 4" in printed
    assert "A typical run of the first group is in sweep/0.1/2" in printed
    page = Path("sweep/report.html").read_text()
    assert facts["effects"][0]["text"] in page
    assert 'href="./0.1/2/report.html"' in page


def test_runs_without_their_weights_are_ranked_but_not_named(report):
    write_seeded_sweep()
    for seed in (2, 3):
        shutil.rmtree(f"sweep/0.1/{seed}/model")
    _, printed = report()
    assert "1 0.1 1.2033 2 damaged" in printed
    assert "A typical run of the first group is in sweep/0.1/1" in printed

    for weights in list(Path("sweep").glob("*/*/model")):
        shutil.rmtree(weights)
    facts, printed = report()
    assert [job["place"] for job in facts["jobs"]] == [1, 2, 3, 4, 5, 6]
    assert facts["warnings"] == ["0.1/1, 0.1/2, 0.1/3 and 3 more: model/ is missing."]
    assert "every run in first place is damaged" in printed


@pytest.mark.parametrize(
    "extra",
    [
        lambda number, seed: {"plugins": {"mine": {"out": f"llama-2/seed-{seed}"}}},
        lambda number, seed: {"paths": {"output_dir": f"multirun/{number}"}},
        lambda number, seed: {"adapter": {"dropout": 0 if seed == 1 else 0.0}},
        lambda number, seed: {"seed": seed, "tags": [f"seed-{seed}"]},
        lambda number, seed: {"plugins": {"mine": {"noise_seed": 100 + seed}}},
    ],
)
def test_a_setting_that_only_follows_the_seed_or_the_job_splits_no_group(report, extra):
    write_seeded_sweep(extra)
    groups = report()[0]["groups"]
    assert [(list(group["settings"]), group["seeds"]) for group in groups] == [(["train.learning_rate"], [1, 2, 3])] * 2


def test_held_out_rows_may_follow_the_seed(report):
    write_seeded_sweep(lambda number, seed: {"dataset": {"seed": seed}}, rows=str)
    facts, _ = report()
    assert (len(facts["groups"]), facts["best"]["verdict"], facts["warnings"]) == (2, "ahead", [])


def test_jobs_from_other_starting_weights_are_not_one_group(report):
    for seed in (1, 2, 3):
        config = write_job(str(seed), {"loss": seed}, swept={"train.seed": str(seed)}) / "config.yaml"
        stored = yaml.safe_load(config.read_text())
        stored["train"]["seed"] = seed
        stored["run"]["result"] = {"model": "new" if seed == 3 else "old", "plugins": []}
        config.write_text(yaml.safe_dump(stored))

    facts, _ = report()

    assert [group["seeds"] for group in facts["groups"]] == [[1, 2], [3]]
    assert facts["differences"]["source"] == {"digest of the model's weights": {"1": "old", "2": "old", "3": "new"}}


def test_with_one_seed_the_jobs_are_ranked_and_the_noise_is_said_to_be_unknown(report):
    for rate in (1, 2):
        write_job(str(rate), {"loss": rate}, settings={"train": {"seed": 42, "learning_rate": rate}})

    facts, printed = report()

    assert [(group["mean"], group["low"]) for group in facts["groups"]] == [(1, None), (2, None)]
    assert facts["effects"] == []
    assert "sweep the settings with train.seed=1,2,3. The best is in sweep/1" in printed
