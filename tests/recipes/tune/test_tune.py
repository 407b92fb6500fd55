"""`tune` from end to end, with real processes and a tiny model."""

import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import yaml

from recipes.config.recipes import find_recipe
from recipes.predict.choice import choice_behind
from recipes.run_folder.opening import open_run
from recipes.run_folder.prompts import read_prompts
from recipes.tune.halving import Budget
from recipes.tune.plan import plan_search
from recipes.tune.request import read_request
from tests.support import forked
from tests.support.commands import answer, command, refusal
from tests.support.runs import Result, reference, train_here
from tests.support.searching import noted, search_plugin
from tests.support.tiny import words, write_rows

pytestmark = pytest.mark.processes
RATE, STEPS = "train.learning_rate", "train.max_steps"
ROWS = [{"prompt": f"{n} {words(n, 2)}", "completion": f"{words(n % 2, 12)} {n}"} for n in range(30)]


@pytest.fixture(scope="module")
def data(tiny_model, tmp_path_factory):
    """An ordinary run trains on 22 rows for 2 epochs of 4 steps, and holds out 8."""
    file = write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)
    return [f"model.name={tiny_model}", f"dataset.path={file}", "dataset.eval_rows=8", "train.batch_size=7"]


def tune(*arguments, code=0):
    return forked.python("-m", "recipes.tune", *arguments, code=code)


def result_of(*arguments, code=0):
    return json.loads(tune(*arguments, "json=true", code=code).stdout)


@pytest.fixture(scope="module")
def searched(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    arguments = [*data, f"{RATE}=3e-3", "trials=8", search_plugin("CountsRows"), f"output_dir={folder}/search"]
    done = forked.Python("-m", "recipes.tune", *arguments, "json=true", cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.finish().returncode == 0, done.stderr
    result = json.loads(done.stdout)
    return SimpleNamespace(
        folder=folder / "search", arguments=arguments, json=result, search=result["search"], printed=done.stderr
    )


def test_a_given_value_is_where_the_search_starts_and_the_default_is_a_trial_beside_it(searched):
    assert searched.search["start"] == {RATE: "0.003", "train.num_train_epochs": "2", "adapter.r": "16"}
    assert searched.search["default"] == searched.search["start"] | {RATE: "0.001"}
    assert searched.search["default"] in [job["settings"] for job in searched.json["jobs"]]
    assert Counter(trial["round"] for trial in searched.search["trials"]) == {1: 4, 2: 3, 3: 1}
    assert "from 0.003  (as given)" in searched.printed


def test_each_trial_trained_with_its_settings_and_the_best_has_won(searched):
    losses = []
    for job in searched.json["jobs"]:
        config = yaml.safe_load(Path(job["output_dir"], "config.yaml").read_text())
        assert config["train"]["learning_rate"] == float(job["settings"][RATE])
        assert config["train"]["num_train_epochs"] == float(job["settings"]["train.num_train_epochs"])
        losses.append(Result(Path(job["output_dir"])).summary["eval_after"]["loss"])
    assert losses == sorted(losses)
    assert searched.search["winner"] == searched.json["jobs"][0]["settings"]


def test_no_trial_has_seen_a_test_row_or_trained_on_a_validation_row(searched):
    best = read_prompts(searched.folder / "best")
    test_rows = set(best.held_out)
    assert (len(test_rows), len(best.train)) == (8, 22)
    for job in searched.json["jobs"]:
        trial = read_prompts(Path(job["output_dir"]))
        assert (len(trial.train), len(trial.held_out)) == (14, 8)
        assert len({*trial.train, *trial.held_out, *test_rows}) == 30


def test_the_two_last_runs_are_those_of_the_plain_command(searched, data):
    winner = [f"{key}={value}" for key, value in searched.search["winner"].items()]
    for name, settings in {"winner": [*winner, "final_weights=last"], "default": []}.items():
        plain = train_here("sft", *data, *settings)
        ours = Result(searched.folder / {"winner": "best", "default": "default"}[name])
        torch.testing.assert_close(ours.weights, plain.weights)
        assert searched.search["test"][name] == pytest.approx(plain.summary["eval_after"]["loss"])


def test_its_interval_is_that_of_evaluate_on_the_same_rows(searched):
    runs = shutil.copytree(searched.folder, "copy")
    loss = answer("evaluate", f"run={runs}/best", f"against={runs}/default", "generate=0")["metrics"]["loss"]
    test = searched.search["test"]
    assert [test["low"], test["high"]] == pytest.approx([loss["change"]["low"], loss["change"]["high"]], abs=1e-4)
    assert test["outcome"] == loss["verdict"] == "better"


def test_no_trial_reads_the_rows(searched):
    """A plugin sees them as each of the two splits is made, and again in each of the two ordinary runs."""
    assert Counter(noted(searched.folder.parent / "rows_read")) == {row["prompt"]: 4 for row in ROWS}


def test_terminal_json_and_report_say_the_same_and_report_ranks_only_the_trials(searched):
    page = (searched.folder / "report.html").read_text()
    for text in (searched.printed, searched.search["text"], page):
        assert "The winner beat the default settings." in text
        assert f"its held-out loss is {searched.search['test']['winner']:.4f}, against" in text
    reported = answer("report", f"run={searched.folder}")
    assert (reported["jobs"], reported["search"], reported["warnings"]) == (searched.json["jobs"], searched.search, [])


def test_a_finished_search_trains_nothing_again_even_without_its_trials_weights(searched):
    shutil.copytree(searched.folder, "copy")
    for weights in Path("copy/trials").glob("*/model"):
        shutil.rmtree(weights)
    logs = {log: log.stat().st_mtime_ns for log in Path("copy").rglob("metrics.jsonl")}
    assert result_of(*searched.arguments, "output_dir=copy")["search"] == searched.search
    assert {log: log.stat().st_mtime_ns for log in Path("copy").rglob("metrics.jsonl")} == logs


@pytest.mark.slow
def test_another_winner_moves_the_earlier_one_aside(searched):
    shutil.copytree(searched.folder, "copy")
    search = result_of(*searched.arguments, "output_dir=copy", "objective=max:loss", "trials=6")["search"]
    assert search["winner"] != searched.search["winner"]
    torch.testing.assert_close(Result(Path("copy/best.old-1")).weights, Result(searched.folder / "best").weights)


def test_a_folder_with_anything_else_is_refused_and_left_as_it_is(searched):
    before = (searched.folder / "tune.json").read_text()
    assert "holds a search with other data or settings" in refusal("tune", *searched.arguments, "train.seed=1")
    assert (searched.folder / "tune.json").read_text() == before
    assert "is not a search's folder" in refusal("tune", *searched.arguments, f"output_dir={searched.folder}/best")


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("name", "code", "steps_again"), [("SIGKILL", -9, 1), ("SIGTERM", 130, 0), ("SIGINT", 130, 0)])
def test_started_again_after_a_signal_it_repeats_no_finished_trial(name, code, steps_again, data):
    arguments = [*data, f"{STEPS}=6", "trials=5", "default_trial=false", search_plugin("NotesSteps"), "output_dir=s"]
    Path("signal").write_text(f"{name} 5")  # after two trials of two steps, and one step of the third
    stopped = tune(*arguments, code=code)
    psutil.wait_procs([one for one in psutil.process_iter(["cwd"]) if is_rank_here(one)], timeout=60)
    assert "Traceback" not in stopped.stderr
    assert "The search has not finished" in command("report", "run=s")[0]

    again = tune(*arguments)
    assert again.stdout.count("(from before)") >= 2
    assert sum(count - 1 for count in Counter(noted("steps")).values()) == steps_again
    assert len(set(noted("steps"))) == 3 * 2 + 6 + 18 + json.loads(Path("s/best/summary.json").read_text())["steps"]
    assert "The default settings were left out" in again.stdout
    assert not Path("s/default").exists()


def is_rank_here(process):
    return process.info["cwd"] == str(Path.cwd()) and process.ppid() == 1


@pytest.mark.slow
def test_trials_share_the_free_gpus_and_come_to_the_result_of_one_cpu(searched):
    arguments = [*searched.arguments, "precision=fp32", search_plugin("HoldsItsGpu"), "output_dir=s", "json=true"]
    done = forked.python("-m", "tests.support.searching", "free,busy,free", *arguments)
    result = json.loads(done.stdout)
    gpus = dict(line.split() for line in noted("gpus"))
    of_trials = [gpus[Path(trial["name"]).name] for trial in result["search"]["trials"]]
    assert of_trials[:2] == ["GPU-0", "GPU-2"]
    assert of_trials[-1] == gpus["best"] == "GPU-0,GPU-2"
    assert [job["settings"] for job in result["jobs"]] == [job["settings"] for job in searched.json["jobs"]]
    assert result["search"]["test"]["winner"] == pytest.approx(searched.search["test"]["winner"], abs=1e-3)


@pytest.mark.slow
def test_a_trial_that_diverges_loses_and_is_not_tried_again(data):
    arguments = [*data, f"{RATE}=3e-3", "trials=6", search_plugin("DivergesAbove"), "output_dir=s"]
    result = result_of(*arguments)
    last = result["jobs"][-1]
    assert (last["settings"][RATE], last["place"], last["status"]) == ("0.009", None, "failed")
    assert "diverged" in last["error"]
    assert result["search"]["winner"][RATE] == "0.003"
    assert tune(*arguments).stdout.count("(from before)") == 6


@pytest.mark.slow
def test_a_crash_of_every_trial_ends_the_search_and_the_next_command_tries_again(data):
    arguments = [*data, "trials=5", "default_trial=false", search_plugin("Crashes"), "output_dir=s"]
    assert "no trial could be trained" in tune(*arguments, code=1).stderr
    assert "&lt;b&gt;a crash" in Path("s/report.html").read_text()
    Path("calm").touch()
    assert [job["status"] for job in result_of(*arguments)["jobs"]] == ["finished"] * 5


@pytest.mark.slow
def test_dpo_searches_beta_and_tests_on_the_file_of_held_out_rows(small_run):
    result = result_of("recipe=dpo", *small_run["dpo"], f"{RATE}=3e-3", "trials=13", "validation_rows=4")
    assert result["metric"] == "reward_accuracy"
    assert "0.3" in {job["settings"]["train.beta"] for job in result["jobs"]}
    assert (result["search"]["validation_rows"], result["search"]["test"]["rows"]) == (4, 5)
    summary = Result(Path(result["output_dir"])).summary
    assert summary["data"]["train_rows"] == 11
    assert result["search"]["test"]["winner"] == summary["eval_after"]["reward_accuracy"]


@pytest.mark.slow
def test_an_objective_that_no_trial_has_stops_the_search(data):
    assert "no finished job has the figure fame" in tune(*data, "trials=6", "objective=max:fame", code=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dpo", "Name the recipe as recipe=dpo"),
        ("trials=2", "Give trials=6 or more"),
        ("-m adapter.r=4,8", "Leave out -m"),
        ("resume=runs/a", "Leave out resume="),
        ("objective=drift", "not measured on held-out rows"),
        ("vary=train.beta", "this run has no beta"),
        ("vary=adapter.r adapter=none", "this run has no adapter"),
        ("train.learning_rate=0", "learns nothing"),
        ("train.learning_rat=1e-4", "Did you mean train.learning_rate"),
        ("dataset.eval_rows=null dataset.eval_fraction=0", "tune needs held-out rows"),
        ("train.push_to_hub=true", "a search uploads nothing"),
        ("dataset.eval_rows=15", "Set validation_rows=3"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(arguments, message, data):
    assert message in refusal("tune", *arguments.split()[:1], *data, *arguments.split())
    assert not Path("runs").exists()


def test_the_rank_of_an_adapter_that_is_continued_is_not_searched(data, small_run):
    earlier = reference("sft", *small_run["sft"])
    assert "keeps its rank" in refusal("tune", *data, f"model.name={earlier.folder}", "vary=adapter.r")


def planned(*arguments, validation_rows=None):
    request = read_request(find_recipe("sft"), list(arguments))
    return plan_search(request, Budget.of(6, has_default=True), "auto", validation_rows)


@pytest.mark.parametrize("seed", range(3))
def test_few_validation_rows_of_many_classes_leave_every_test_row_out_of_the_trials(tiny_model, seed):
    rows = [{"text": f"{n} {words(n, 2)}", "label": f"class {n % (3 + n % 17)}"} for n in range(150)]
    file = write_rows(Path("labels.jsonl"), rows)
    plan = planned(f"model.name={tiny_model}", f"dataset.path={file}", f"dataset.seed={seed}", validation_rows=5)
    trial = plan.template.run.data.prompts
    assert len(trial.held_out) == 5
    assert sorted([*trial.train, *trial.held_out]) == sorted(plan.default.data.prompts.train)


def test_prompts_that_an_earlier_stage_has_used_up_are_refused_with_that_cause(data):
    earlier = train_here("sft", *data, "dataset.eval_rows=3", "train.max_steps=1")
    assert "an earlier stage was trained on most" in refusal("tune", *data, f"model.name={earlier.folder}")


def test_the_test_rows_can_vouch_for_the_winner_even_after_it_is_moved(searched):
    for folder in (searched.folder / "best", shutil.copytree(searched.folder / "best", "moved")):
        assert choice_behind(open_run({"run": str(folder), "base": "", "allow_code": "false"})).runs == 1
    notes = answer("evaluate", "run=moved", "generate=0", "baselines=false")["notes"]
    assert [note for note in notes if "flatter" in note] == []
