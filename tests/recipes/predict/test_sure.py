"""`predict min_accuracy=`, with a tiny model that tells two words apart and can only guess at a third."""

import json
import shutil
from pathlib import Path

import pandas
import pytest
import yaml

from recipes.answers.coverage import Graded, coverage_curve
from recipes.predict import answering, inputs, journal
from recipes.predict.threshold import RISK, pick_threshold
from tests.support.commands import answer, command, refusal
from tests.support.runs import reference
from tests.support.tiny import EXAMPLES, write_rows

pytestmark = pytest.mark.quick


def tickets(first, count):
    rows = []
    for number in range(first, first + count):
        word = ("red", "blue", "red", "blue", "salt")[number % 5]
        label = {"red": "sun", "blue": "cat"}.get(word, ("sun", "cat")[number * 7919 // 13 % 2])
        rows.append({"text": f"{number} {word}", "label": label})
    return rows


TRAINING = tickets(100, 200)


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("rows") / "tickets.jsonl", TRAINING)
    settings = ["train.learning_rate=5e-3", "train.max_steps=60", "train.batch_size=16", "dataset.eval_rows=40"]
    kept = ["train.save_strategy=steps", "train.save_steps=20", "train.save_total_limit=5", "curve_points=2"]
    model = [f"model.name={tiny_model}", "adapter=none", "final_weights=last"]
    return reference("sft", *model, f"dataset.path={rows}", *settings, *kept)


@pytest.fixture
def arguments(trained):
    write_rows(Path("in.jsonl"), tickets(700, 100))
    write_rows(Path("more.jsonl"), tickets(400, 200))
    return [f"run={trained.folder}", "dataset.path=in.jsonl", "to=out.jsonl"]


def output(name="out.jsonl"):
    return pandas.read_json(name, lines=True, precise_float=True)


def curve_in(table):
    return coverage_curve(map(Graded, table.probability, table.prediction == table.label))


def test_the_sure_rows_are_those_above_the_threshold_of_the_calibration_rows(arguments):
    command("predict", arguments[0], "dataset.path=more.jsonl", "to=more_out.jsonl")
    expected = pick_threshold(curve_in(output("more_out.jsonl")), 0.95)

    report = answer("predict", *arguments, "min_accuracy=0.95", "calibration=more.jsonl")

    sure, rows = report["sure"], output()
    assert sure["threshold"] == pytest.approx(expected.threshold, abs=1e-4)
    assert (sure["calibration_rows"], sure["expected_share"]) == (200, expected.rows / 200)
    assert list(rows) == ["text", "label", "prediction", "probability", "is_sure"]
    assert list(rows.is_sure) == list(rows.probability >= sure["threshold"])
    assert 70 < sure["rows"] == rows.is_sure.sum() < 100
    assert report["accuracy"]["sure"]["value"] == (rows.prediction == rows.label)[rows.is_sure].mean() >= 0.95
    assert report["accuracy"]["value"] < 0.95


def test_too_few_rows_promise_nothing_and_the_rows_that_are_asked_for_do(arguments):
    said = command("predict", *arguments, "min_accuracy=0.95", "json=true")
    sure = json.loads(said[0])["sure"]
    assert (sure["threshold"], sure["rows"], sure["calibration_rows"]) == (None, 0, 40)
    assert not output().is_sure.any()
    assert "the 40 held-out rows cannot promise 95%" in said[1]
    assert f"about {sure['more_rows']} more labelled rows" in said[1]

    write_rows(Path("asked.jsonl"), tickets(1000, sure["more_rows"]))
    assert answer("predict", *arguments, "to=a.csv", "min_accuracy=0.95", "calibration=asked.jsonl")["sure"]["rows"]
    assert answer("predict", *arguments, "to=b.csv", f"min_accuracy={sure['highest_accuracy']}")["sure"]["rows"]


def test_trained_and_repeated_rows_do_not_count(arguments):
    write_rows(Path("mixed.jsonl"), TRAINING + tickets(400, 10) * 9)
    sure = answer("predict", *arguments, "min_accuracy=0.95", "calibration=mixed.jsonl")["sure"]
    assert (sure["calibration_rows"], sure["threshold"]) == (40 + 10, None)
    assert sure["notes"] == [
        "rows that do not count, since the run has seen them: 160",
        "rows that do not count, since they repeat a prompt or lack a label: 80",
    ]


@pytest.fixture
def risks(monkeypatch):
    """The risk at which each threshold is picked."""
    from recipes.predict import promise

    taken = []

    def picking(curve, accuracy, risk):
        taken.append(risk)
        return pick_threshold(curve, accuracy, risk)

    monkeypatch.setattr(promise, "pick_threshold", picking)
    return taken


def test_the_steps_that_the_held_out_rows_could_choose_share_one_risk(arguments, risks):
    chosen = []
    for step in (20, 40, 60):
        report = answer("predict", *arguments, f"to={step}.csv", f"checkpoint={step}", "min_accuracy=0.7")
        chosen.append(report["sure"]["rows_chose"])
    assert chosen == ["this checkpoint among 3 steps", "this checkpoint among 3 steps", None]
    assert sum(risks) == pytest.approx(RISK)

    said = command("predict", *arguments, "checkpoint=40", "min_accuracy=0.7", "calibration=more.jsonl")
    assert risks[-1] == RISK
    assert "chose" not in "".join(said)


def test_the_runs_of_a_sweep_share_one_risk(trained, arguments, risks):
    command("predict", *arguments, "min_accuracy=0.7")
    for job in range(4):
        shutil.copytree(trained.folder, f"sweep/{job}")
    Path("sweep/multirun.yaml").touch()
    said = command("predict", *arguments, "run=sweep/2", "to=swept.csv", "min_accuracy=0.7")[1]
    assert "the held-out rows chose this run among 4, which flatters it" in said
    assert risks[1] == pytest.approx(risks[0] / 4)


def test_a_run_that_left_its_sweep_needs_new_rows(trained, arguments):
    config_file = shutil.copytree(trained.folder, Path("winner")) / "config.yaml"
    config = yaml.safe_load(config_file.read_text())
    config["run"]["swept"] = {"train.seed": "1"}
    config_file.write_text(yaml.safe_dump(config))
    asked = [*arguments, "run=winner", "min_accuracy=0.7"]
    assert "calibration=FILE" in refusal("predict", *asked)
    write_rows(Path("mixed.jsonl"), TRAINING + tickets(400, 30))
    assert answer("predict", *asked, "calibration=mixed.jsonl")["sure"]["calibration_rows"] == 30


def test_a_killed_command_goes_on_to_the_same_file_and_figures_whatever_accuracy_it_asked(arguments, monkeypatch):
    monkeypatch.setattr(inputs, "WINDOW", 30)
    asked = ["min_accuracy=0.9", "calibration=more.jsonl", "batch_size=8"]
    whole = answer("predict", *arguments, *asked, "to=whole.jsonl")
    add = journal.Journal.add

    def dying(self, window, answers):
        add(self, window, answers)
        if window == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(journal.Journal, "add", dying)
        command("predict", *arguments, "min_accuracy=0.99", "batch_size=8", code=130)
    printed, said = command("predict", *arguments, *asked, "json=true")
    assert "going on after 68 rows" in said
    assert json.loads(printed) | {"to": ""} == whole | {"to": ""}
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


def test_a_row_without_an_answer_is_not_sure_and_the_inputs_own_column_stays(arguments):
    write_rows(Path("in.jsonl"), [{"text": "7 red", "is_sure": "mine"}, {"text": "", "is_sure": "mine"}])
    said = command("predict", *arguments, "min_accuracy=0.5")[0]
    assert (list(output().is_sure), list(output().is_sure_2)) == (["mine", "mine"], [True, False])
    assert "Every answer is sure" in said
    assert "see column is_sure_2" in said


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        (["min_accuracy=95"], "a share above 0 and below 1"),
        (["min_accuracy=1"], "a share above 0 and below 1"),
        (["min_accuracy=nan"], "a share above 0 and below 1"),
        (["min_accuracy=high"], "a share above 0 and below 1"),
        (["calibration=more.jsonl"], "Add that, as in min_accuracy=0.95"),
        (["min_accuracy=0.9", "classes=false"], "Leave out classes=false"),
        (["min_accuracy=0.9", "calibration=gone.csv"], "calibration=gone.csv"),
        (["min_accuracy=0.9", "calibration=seen.jsonl"], "has seen every row of seen.jsonl"),
        (["min_accuracy=0.9", "calibration=bare.jsonl"], "no row of bare.jsonl has a label of the run"),
        (["min_accuracy=0.9", "calibration=other.jsonl"], "no row of other.jsonl has a label of the run"),
        (["min_accuracy=0.9", "dataset.system_prompt=moon"], "asked with another dataset.prompt"),
        (["min_accuracy=0.9", "dataset.prompt=Sort: {text}"], "asked with another dataset.prompt"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads_and_leave_nothing(
    trained, arguments, mistake, expected, monkeypatch
):
    held_out = pandas.read_parquet(trained.folder / "held_out.parquet").origin
    held_lines = {int(origin.split()[-1]) for origin in held_out}
    write_rows(Path("seen.jsonl"), [row for line, row in enumerate(TRAINING, 1) if line not in held_lines])
    write_rows(Path("bare.jsonl"), [{"text": "red"}])
    write_rows(Path("other.jsonl"), [{"text": "red", "label": "bird"}, {"text": "blue", "label": "dog"}])
    before = set(Path().iterdir())
    monkeypatch.setattr(answering, "load_models", None)
    assert expected in " ".join(refusal("predict", *arguments, *mistake).split())
    assert set(Path().iterdir()) == before


def test_a_run_without_labels_is_refused_before_the_model_loads(small_run, monkeypatch):
    run = reference("sft", *small_run["sft"]).folder
    monkeypatch.setattr(answering, "load_models", None)
    rows = write_rows(Path("in.jsonl"), EXAMPLES)
    said = refusal("predict", f"run={run}", f"dataset.path={rows}", "to=out.csv", "min_accuracy=0.9")
    assert "did not learn a closed set of labels" in said
