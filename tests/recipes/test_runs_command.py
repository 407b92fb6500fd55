"""`runs` lists the runs below a folder, whatever state they are in."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support.commands import answer, command, refusal
from tests.support.runs import PLAIN_SGD, copy_of, python, reference, with_tests

pytestmark = pytest.mark.quick


@pytest.fixture
def add_run(small_run):
    """A function that puts a copy of a finished run into runs/."""
    run = reference("sft", *small_run["sft"], "tags=[baseline,v2]")
    return lambda name: copy_of(run, Path("runs", name)).folder


def listed(*arguments):
    return {Path(run["output_dir"]).name: run for run in answer("runs", *arguments)["runs"]}


def edit_summary(folder, **fields):
    file = folder / "summary.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def replace_in(file, old, new):
    file.write_text(file.read_text().replace(old, new, 1))


def test_runs_and_the_jobs_of_sweeps_are_listed_newest_first(add_run):
    for name, time in (("a", 2000), ("sweep/b", 3000), ("c", 1000)):
        os.utime(add_run(name) / "config.yaml", (time, time))
    Path("runs/sweep/multirun.yaml").touch()
    Path("runs/empty").mkdir()

    runs = listed()
    assert list(runs) == ["b", "a", "c"]
    loss = json.loads(Path("runs/a/summary.json").read_text())["eval_after"]["loss"]
    assert [runs["a"][key] for key in ("state", "figure_name", "figure")] == ["finished", "loss", loss]
    assert runs["a"]["tags"] == ["baseline", "v2"]
    assert runs["a"]["size_bytes"] == sum(file.stat().st_size for file in Path("runs/a").rglob("*") if file.is_file())
    assert runs["b"]["output_dir"] == str(Path("runs/sweep/b").resolve())

    lines = command("runs")[0].splitlines()
    assert lines[0] == "runs/sweep/b"
    assert lines[1].split()[:3] == ["finished", "loss", f"{loss:.4f}"]
    assert lines[1].endswith("B  baseline, v2")
    assert list(listed("runs/sweep")) == list(listed("folder=runs/sweep/b")) == ["b"]


def test_each_recipe_has_its_own_figure(small_run, unpaired_run):
    dpo = copy_of(reference("dpo", *small_run["dpo"]), "runs/dpo")
    grpo = copy_of(reference("grpo", *unpaired_run["grpo"], *PLAIN_SGD), "runs/grpo")
    runs = listed()
    assert (runs["dpo"]["figure_name"], runs["grpo"]["figure_name"]) == ("reward_accuracy", "reward")
    assert runs["dpo"]["figure"] == dpo.summary["eval_after"]["reward_accuracy"]
    assert runs["grpo"]["figure"] == pytest.approx(grpo.summary["eval_after"]["reward"])


def test_a_run_that_has_not_ended_well_is_not_finished(add_run):
    verdict = {"kind": "diverged", "text": "Diverged: far worse.", "failed": True, "next": ""}
    edit_summary(add_run("worse"), verdict=verdict)
    for name in ("running", "killed", "stopped", "crashed"):
        shutil.rmtree(add_run(name) / "model")
    edit_summary(Path("runs/stopped"), status="interrupted", eval_after=None)
    edit_summary(Path("runs/crashed"), status="failed", error="out of memory\nin step 2")
    Path("runs/running/summary.json").unlink()
    Path("runs/killed/summary.json").unlink()

    with FileLock("runs/running/.lock"):
        states = {name: (run["state"], run["cause"]) for name, run in listed().items()}
    assert states == {
        "worse": ("failed", "Diverged: far worse."),
        "running": ("running", None),
        "killed": ("unfinished", None),
        "stopped": ("interrupted", None),
        "crashed": ("failed", "out of memory"),
    }


@pytest.mark.parametrize("name", ["config.yaml", "summary.json"])
def test_a_damaged_file_is_named_and_hides_no_other_run(add_run, name):
    whole = (add_run("whole") / name).read_bytes()
    lines = whole.splitlines(keepends=True)
    contents = [b"", b"{}\n", b"[1]\n", b"null\n", b"\xff\x00", b"[" * 100_000, b'{"run": 1, "format_version": "a"}\n']
    contents += [whole[: len(whole) // 2], whole[:-5], b"".join(lines[: len(lines) * 3 // 4])]
    for number, content in enumerate(contents):
        (add_run(f"{number}") / name).write_bytes(content)
    (add_run("missing") / name).unlink()

    runs = listed()
    assert runs.pop("whole")["state"] == "finished"
    assert [(run["state"], run["cause"].split()[0]) for run in runs.values()] == [("damaged", name)] * (
        len(contents) + 1
    )
    assert f"{name} is missing." in command("runs")[0]


def test_a_lost_model_a_wrong_field_and_a_newer_format_are_told_apart(add_run):
    shutil.rmtree(add_run("no-model") / "model")
    (add_run("no-weights") / "model/adapter_model.safetensors").unlink()
    edit_summary(add_run("wrong"), eval_after="good")
    edit_summary(add_run("newer-summary"), format_version=2)
    replace_in(add_run("newer") / "config.yaml", "format_version: 1", "format_version: 2")

    runs = listed()
    assert {name: run["state"] for name, run in runs.items() if run["state"] != "damaged"} == {
        "newer": "newer",
        "newer-summary": "newer",
    }
    assert runs["no-model"]["cause"] == "model/ is missing."
    assert runs["no-weights"]["cause"] == "model/ has no weights."
    assert "eval_after" in runs["wrong"]["cause"]
    assert runs["wrong"]["tags"] == ["baseline", "v2"]


def test_a_folder_that_cannot_be_read_is_damaged(add_run):
    add_run("open")
    closed = add_run("closed")
    closed.chmod(0)
    line = [sys.executable, "-m", "recipes.runs", "json=true"]
    if os.geteuid() == 0:  # root reads every folder, unless it gives up that right
        line = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", *line]
    done = subprocess.run(line, capture_output=True, check=False, env=with_tests())
    closed.chmod(0o700)

    assert done.returncode == 0, done.stderr
    runs = {Path(run["output_dir"]).name: run for run in json.loads(done.stdout)["runs"]}
    assert (runs["open"]["state"], runs["closed"]["state"]) == ("finished", "damaged")
    assert "Permission denied" in runs["closed"]["cause"]


def test_the_runs_of_the_first_release_are_whole():
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/format_1.tar.gz", filter="data")
    runs = listed("folder=.")
    assert runs["finished"]["state"] == "finished"
    assert [name for name, run in runs.items() if run["state"] == "damaged"] == []


def test_a_tag_chooses_runs_and_long_or_odd_tags_stay_text_within_80_columns(add_run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    add_run("plain")
    tags = "".join(f"  - tag-number-{number}\n" for number in range(9)) + '  - "[red]\\e[2J"\n'
    replace_in(add_run("odd") / "config.yaml", "  - baseline\n", tags)

    assert list(listed("tag=baseline")) == ["plain"]
    assert "Did you mean baseline?" in command("runs", "tag=baselin")[0]
    printed = command("runs")[0]
    assert r"[red]\x1b[2J" in printed
    assert max(map(len, printed.splitlines())) <= 80


def test_a_project_without_runs_is_no_mistake_and_a_wrong_folder_is():
    Path("config.yaml").touch()
    Path("logs").mkdir()
    assert answer("runs")["runs"] == answer("runs", "folder=.")["runs"] == []
    assert "does not exist" in refusal("runs", "folder=rusn")
    assert "is a file" in refusal("runs", "folder=config.yaml")


def test_the_command_starts_beside_a_runs_folder_and_imports_no_torch(add_run):
    add_run("a")
    Path("recipes/runs").mkdir(parents=True)
    done = python("-X", "importtime", "-m", "recipes.runs", "json=true")
    assert len(json.loads(done.stdout)["runs"]) == 1
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
