"""What a run's page says, and the command that writes it."""

import html
import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
from filelock import FileLock

from recipes import Plugin, RunError
from recipes.core.errors import Interrupted
from recipes.report.__main__ import main
from recipes.report.writing import write_report
from tests.support.folders import logged, write_evaluation, write_run
from tests.support.runs import plugin, python, train_here
from tests.support.tiny import EXAMPLES, PAIRS, make_model, write_rows

pytestmark = pytest.mark.quick
FIXTURE = Path(__file__).parents[2] / "fixtures" / "format_1.tar.gz"


def body(folder):
    """Return the HTML inside the <main> element of a folder's report."""
    return Path(folder, "report.html").read_text().partition("<main>")[2].partition("</main>")[0]


def words(folder):
    """Return the text of a folder's report, without tags and with single spaces."""
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body(folder))).split())


def marked(folder, role):
    """Return the pieces of the report's examples that have a role, such as `trained`."""
    examples = "".join(re.findall("<pre>.*?</pre>", body(folder), re.DOTALL))
    pieces = re.findall(f'<span class="{role}">(.*?)</span>', examples, re.DOTALL)
    return [html.unescape(piece) for piece in pieces]


def curves(folder):
    """Return the curves of a folder's report, by the chart's title and the curve's label."""
    page = Path(folder, "report.html").read_text()
    charts = json.loads(re.search('id="chart-data">(.*?)</script>', page)[1])
    found = {}
    for chart in charts:
        for curve in chart["curves"]:
            found[chart["title"], curve["label"]] = curve
    return found


def test_a_run_ends_with_a_report_that_can_be_made_again_without_its_data_or_model(small_run):
    rows = write_rows(Path("rows.jsonl"), EXAMPLES[:11])
    result = train_here("sft", *small_run["sft"], f"dataset.path={rows}", "output_dir=run")
    summary = result.summary
    losses = result.losses
    first = curves("run")
    rows.unlink()
    shutil.rmtree("run/model")
    Path("run/report.html").unlink()
    Path("run").rename("moved")

    assert main(["run=moved"]) == 0

    assert "SFT run damaged" in words("moved")
    assert "Warning: model/ is missing." in words("moved")
    assert curves("moved") == first
    assert [loss for _, loss in first["Loss", "training"]["points"]] == pytest.approx(losses, rel=1e-5)
    assert [step for step, _ in first["Loss", "held-out"]["points"]] == [0, 3]
    assert {"Learning rate", "Gradient norm"} < {title for title, _ in first}
    assert marked("moved", "trained") == [f"{row['completion']}<|im_end|>" for row in EXAMPLES[:3]]
    assert f"Held-out loss {summary['eval_after']['loss']:.4f}" in words("moved")
    assert f"{summary['tokens_per_second']:,.0f} tokens a second" in words("moved")
    assert f"first step {summary['ranks'][0]['memory_gib']['cpu']['first_step']:.2f} GiB" in words("moved")
    assert "batch_size 4" in words("moved")


def test_a_stored_example_is_short_and_holds_no_token():
    token = "hf_" + "x" * 34
    rows = write_rows(Path("rows.jsonl"), [{"prompt": token, "completion": "three green " * 200 + "salt"}])
    model = make_model(Path("long").resolve(), max_position_embeddings=1024)
    train_here("sft", f"model.name={model}", f"dataset.path={rows}", "output_dir=run")

    assert token not in Path("run/audit.json").read_text()
    assert "<hidden>" in marked("run", "context")[0]
    assert re.fullmatch(
        r"three.{695} \[\.{3} 1,014 characters not shown.*salt<\|im_end\|>", marked("run", "trained")[0]
    )


def test_dpo_has_its_rewards_and_pairs(small_run):
    result = train_here("dpo", *small_run["dpo"], "train.learning_rate=1e-3")

    for side in ("chosen", "rejected"):
        rewards = [step[f"rewards/{side}"] for step in result.metrics[1:]]
        drawn = [reward for _, reward in curves(result.folder)["Rewards", side]["points"]]
        assert drawn == pytest.approx(rewards, rel=1e-5)
        assert marked(result.folder, side)[0].startswith(PAIRS[0][side])
    assert f"Reward accuracy {result.summary['eval_after']['reward_accuracy']:.1%}" in words(result.folder)


class ReportsMidway(Plugin):
    """Notes whether an old report is still there when training starts, and writes a report as midway.html."""

    def attach(self, trainer, run):
        Path("was-stale").write_text(str((run.folder / "report.html").exists()))
        write_report(run.folder)
        (run.folder / "report.html").rename("midway.html")


def test_a_run_that_stops_has_a_report_until_it_goes_on(small_run):
    overrides = [*small_run["sft"], *plugin("Mishap"), "output_dir=run"]
    Path("mishap").write_text("SIGTERM stepping 2")
    with pytest.raises(Interrupted):
        train_here("sft", *overrides, plugins=[ReportsMidway()])
    assert "The run was interrupted" in words("run")
    assert "Steps 2 of 3" in words("run")

    Path("mishap").unlink()
    train_here("sft", *overrides, plugins=[ReportsMidway()])
    assert Path("was-stale").read_text() == "False"
    assert "The run was still going" in Path("midway.html").read_text()
    assert "SFT run finished" in words("run")


def test_a_failed_run_has_a_report_with_its_error(small_run):
    with pytest.raises(RunError):
        train_here("sft", *small_run["sft"], *plugin("Trouble", deed="raise", rank=0, step=2), "output_dir=run")
    assert "The run failed. rank 0 failed with ZeroDivisionError: on purpose" in words("run")
    assert len(curves("run")["Loss", "training"]["points"]) == 2


def test_trouble_with_the_report_neither_fails_a_run_nor_hides_its_error(small_run, capsys):
    class Blocks(Plugin):
        def attach(self, trainer, run):
            (run.folder / "report.html").mkdir()

    result = train_here("sft", *small_run["sft"], "output_dir=good", plugins=[Blocks()])
    assert result.summary["status"] == "finished"
    trouble = plugin("Trouble", deed="raise", rank=0)
    with pytest.raises(RunError, match="on purpose"):
        train_here("sft", *small_run["sft"], *trouble, "output_dir=bad", plugins=[Blocks()])
    assert capsys.readouterr().out.count("report.html could not be written (Is a directory)") == 2


def test_a_run_without_a_summary_is_running_or_was_killed(capsys):
    folder = write_run("run", metrics=[*logged(5), {"step": 6, "loss": None}, {"step": 7, "loss": float("nan")}])
    (folder / "summary.json").unlink()
    shutil.rmtree(folder / "model")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')

    def reported():
        assert main(["run=run", "json=true"]) == 0
        return json.loads(capsys.readouterr().out)

    with FileLock(folder / ".lock"):
        assert reported()["status"] == "running"
    assert reported() == {
        "report": str(Path("run/report.html").resolve()),
        "kind": "run",
        "status": "unfinished",
        "warnings": ["the loss was not finite at 2 of the logged steps, first at step 6."],
    }
    assert curves("run")["Loss", "training"]["gaps"] == [6, 7]
    assert "Steps 7" in words("run")


@pytest.mark.parametrize("content", [b'{"step": 1, "sta\n', b"[1]\n", b"\xff\x00\x81\n", b'{"step": "one"}\n'])
@pytest.mark.parametrize(
    "name", ["config.yaml", "summary.json", "audit.json", "metrics.jsonl", "evaluations/held-out.json"]
)
def test_a_damaged_file_is_named_and_the_rest_is_shown(name, content, capsys):
    write_evaluation(write_run("run"))
    Path("run", name).write_bytes(content)

    assert main(["run=run"]) == 0

    assert f"warning: {Path(name).name} " in capsys.readouterr().out
    assert f"Warning: {Path(name).name} " in words("run")
    assert "sequences to train on 15" in words("run")
    assert bool(curves("run")) == (name != "metrics.jsonl")


def test_nothing_in_a_folder_is_run_and_no_token_is_shown():
    token = "hf_" + "x" * 34
    folder = write_run("run", text=token, settings={"plugins": {"mine": {"api_key": "swordfish"}}})
    write_report(folder)
    assert not re.search(f"{token}|swordfish", (folder / "report.html").read_text())

    (folder / "config.yaml").write_text("run: !!python/object/apply:os.mkdir [ran]")
    write_report(folder)
    assert not Path("ran").exists()


def test_an_evaluation_is_shown_with_its_intervals_and_replies():
    folder = write_run("run")
    write_evaluation(folder)
    write_report(folder)
    assert "loss better 1.500 1.400 to 1.600 1.250 1.150 to 1.350 -0.250 -0.300 to -0.200" in words(folder)
    assert "replies that end within noise 50.0% 60.0% +10.0%" in words(folder)
    assert "Base before: hello Tuned after: hello Data" in words(folder)


def test_a_page_of_100_000_steps_is_small_and_keeps_its_spikes():
    entries = list(logged(100_000, "dpo"))
    entries[54_320]["loss"] = 9000.0
    entries[77_776]["loss"] = 0.125

    write_report(write_run("run", "dpo", metrics=entries))
    page = Path("run/report.html")

    assert page.stat().st_size < 5_000_000
    points = curves("run")["Loss", "training"]["points"]
    assert [54_321, 9000.0] in points
    assert [77_777, 0.125] in points
    assert (points[0][0], points[-1][0]) == (1, 100_000)
    assert max(loss for _, loss in curves("run")["Loss", "training"]["trend"]) < 2.2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "as run=DIR"),
        (["runs/good"], "A run is given as run=DIR"),
        (["run=runs/goof"], "Did you mean runs/good?"),
        (["run=runs/good", "objective=loss"], "objective= ranks several runs"),
        (["run=runs", "objective=los"], "Did you mean loss?"),
        (["run=runs", "objective=max:"], "names no figure"),
        (["run=runs/good/logs"], "runs/good?"),
        (["run=runs/good/summary.json"], "runs/good?"),
        (["run=empty"], "is not the folder of a run, and has no run below it. A run's folder has a config.yaml"),
        (["run=~nobody-here/x"], "does not exist"),
        (["run=" + "x" * 300], "File name too long"),
        (["run=runs/newer"], "from a newer Tunewright"),
        (["run=runs/blocked"], "cannot write runs/blocked/report.html: Is a directory"),
        (["run=runs/good", "train.seed=1"], "train.seed is not an option here"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(arguments, expected, capsys):
    write_run("runs/good")
    Path("empty").mkdir()
    write_run("runs/newer", settings={"run": {"format_version": 2}})
    (write_run("runs/blocked") / "report.html").mkdir()
    before = sorted(Path().rglob("*"))

    assert main(arguments) == 2

    assert expected in capsys.readouterr().err
    assert sorted(Path().rglob("*")) == before


@pytest.mark.processes
def test_a_folder_of_the_first_release_is_reported_without_heavy_imports():
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(filter="data")

    done = python("-X", "importtime", "-m", "recipes.report", "run=finished", "json=true")

    assert json.loads(done.stdout)["warnings"] == []
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "jinja2" in imported
    assert not imported & {"torch", "transformers", "datasets", "bokeh"}
    assert "Held-out loss 5.7926 +1.2% from 5.7229" in words("finished")
    assert "sequences to train on 15" in words("finished")
    write_report(Path("interrupted"))
    assert "Steps 6 of 60" in words("interrupted")
