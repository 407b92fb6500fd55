"""`report` on a folder that has all sorts of runs below it."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from recipes.report.__main__ import main
from recipes.run_folder.listing import list_runs
from tests.support.commands import answer
from tests.support.folders import write_run

pytestmark = pytest.mark.quick


def add_to_outline(folder, **fields):
    stored = yaml.safe_load((folder / "config.yaml").read_text())
    stored["run"] |= fields
    (folder / "config.yaml").write_text(yaml.safe_dump(stored))


def compare(capsys, *arguments):
    assert main(["run=runs", "json=true", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def test_runs_are_ranked_only_against_those_that_were_scored_alike(capsys):
    write_run("runs/worse", scores={"loss": 2.0})
    write_run("runs/sweep/nested/better", scores={"loss": 1.0}, settings={"train": {"seed": 42, "learning_rate": 1}})
    write_run("runs/other-rows", scores={"loss": 0.1}, rows="b")
    write_run("runs/dpo", "dpo", scores={"loss": 0.1, "reward_accuracy": 0.8})
    for beta in (0.1, 0.5):
        write_run(f"runs/kto-{beta}", "kto", scores={"loss": beta}, settings={"train": {"seed": 42, "beta": beta}})

    facts = compare(capsys)

    assert facts["kind"] == "comparison"
    assert {run["name"]: (run["place"], run["score"]) for run in facts["runs"]} == {
        "sweep/nested/better": (1, 1.0),
        "worse": (2, 2.0),
        "other-rows": (None, 0.1),
        "dpo": (None, 0.8),
        "kto-0.1": (None, 0.1),
        "kto-0.5": (None, 0.5),
    }
    assert [len(one["jobs"]) for one in compare(capsys, "objective=peak_memory_gib")["sets"]] == [3, 2]


def test_what_differs_is_shown_and_what_a_run_cannot_have_is_not(capsys):
    lora = {"adapter": {"name": "lora", "r": 8}, "plugins": {"mine": {"api_key": "swordfish"}}}
    add_to_outline(write_run("runs/a", settings=lora), versions={"torch": "2.1", "trl": "1"}, data_fingerprint="x")
    add_to_outline(
        write_run("runs/b", settings={"adapter": {"name": "none"}}, rows="b"),
        versions={"torch": "2.2", "trl": "1"},
        data_fingerprint="y",
        commit="abc123",
        uncommitted_changes=True,
        tags=["<b>baseline"],
        notes="before the fix",
    )

    differences = compare(capsys)["differences"]

    assert list(differences["settings"]) == ["adapter.name", "plugins.mine.api_key"]
    assert differences["versions"] == {"torch": {"a": "2.1", "b": "2.2"}}
    assert list(differences["data"]) == ["digest of the held-out rows", "digest of all rows"]
    assert differences["source"] == {"commit": {"a": "none", "b": "abc123 with changes"}}
    page = Path("runs/report.html").read_text()
    assert "&lt;b&gt;baseline" in page
    assert "before the fix" in page
    assert "swordfish" not in page + json.dumps(differences)


@pytest.mark.parametrize("is_sweep", [False, True])
def test_unfinished_damaged_and_newer_runs_do_not_stop_the_rest(capsys, is_sweep):
    for name in ("good", "unfinished", "damaged"):
        write_run(f"runs/{name}")
    write_run("runs/newer", settings={"run": {"format_version": 2}})
    Path("runs/unfinished/summary.json").unlink()
    shutil.rmtree("runs/unfinished/model")
    for name in ("config.yaml", "audit.json", "summary.json", "metrics.jsonl", "curve.json"):
        Path("runs/damaged", name).write_text("[{\n")
    if is_sweep:
        Path("runs/multirun.yaml").touch()

    facts = compare(capsys)

    runs = {Path(run["output_dir"]).name: run for run in facts["jobs" if is_sweep else "runs"]}
    assert {name: run["place"] for name, run in runs.items()} == dict.fromkeys(runs) | {"good": 1}
    assert (len(runs), runs["newer"]["status"]) == (4, "newer")
    assert any(warning.startswith("damaged: config.yaml cannot be read") for warning in facts["warnings"])
    assert any("from a newer Tunewright" in warning for warning in facts["warnings"])


def test_a_run_has_the_state_that_runs_gives_it_and_keeps_the_figures_that_it_has(capsys):
    for name in ("whole", "no-weights", "no-summary", "no-config"):
        write_run(f"runs/{name}")
    write_run("runs/failed", verdict={"failed": True})
    shutil.rmtree(write_run("runs/failed-copy", verdict={"failed": True}) / "model")
    Path("runs/no-weights/model/adapter_model.safetensors").unlink()
    Path("runs/no-summary/summary.json").unlink()
    Path("runs/no-config/config.yaml").unlink()

    facts = compare(capsys)

    assert {run["name"]: (run["status"], run["score"]) for run in facts["runs"]} == {
        "whole": ("finished", 1.25),
        "no-weights": ("damaged", 1.25),
        "no-summary": ("damaged", None),
        "no-config": ("damaged", 1.25),
        "failed": ("failed", None),
        "failed-copy": ("damaged", None),
    }
    listed = {run.folder.name: run.state for run in list_runs(Path("runs"))}
    assert {run["name"]: run["status"] for run in facts["runs"]} == listed
    assert {"no-weights: model/ has no weights.", "no-summary: summary.json is missing."} < set(facts["warnings"])
    assert table_rows()["no-weights"][:2] == ["1.2500", "damaged"]


def write_sweep(folder):
    """Write a sweep over two rates and a variable `seed` of the user's, which the runs do not record."""
    for rate in (1, 2):
        for seed in (1, 2, 3):
            swept = {"train.learning_rate": str(rate), "seed": str(seed)}
            settings = {"train": {"learning_rate": rate, "seed": seed, "max_steps": 4}}
            write_run(f"{folder}/{rate}-{seed}", scores={"loss": rate + seed / 100}, swept=swept, settings=settings)
    Path(folder, "multirun.yaml").touch()


def table_rows():
    """Return the cells that follow each run's name on the page, by that name. The headings are under `run`."""
    tables = Path("runs/report.html").read_text().partition('<div id="curves">')[2].partition('id="differences"')[0]
    rows = {}
    for row in re.findall("<tr.*?</tr>", tables, re.DOTALL):
        cells = [re.sub("<[^>]*>", "", cell).strip() for cell in re.findall("<t[dh].*?</t[dh]>", row, re.DOTALL)]
        rows.setdefault(cells[1], cells[2:])
    return rows


def test_settings_are_judged_only_among_the_jobs_of_one_sweep(capsys):
    write_sweep("runs/sweep")
    (alone,) = compare(capsys)["sets"]
    assert [(effect["key"], effect["verdict"]) for effect in alone["effects"]] == [("train.learning_rate", "matters")]

    write_run("runs/debug", scores={"loss": 9.0}, settings={"train": {"learning_rate": 1, "seed": 1, "max_steps": 1}})
    (mixed,) = compare(capsys)["sets"]
    assert (mixed["effects"], mixed["best"]) == ([], None)
    assert "matters" not in Path("runs/report.html").read_text().partition("<main>")[2].partition("</main>")[0]


def test_the_table_has_each_runs_seed_and_a_column_for_all_that_tells_runs_apart(capsys):
    write_sweep("runs/sweep")
    train = {"learning_rate": 1, "seed": 1, "max_steps": 4}
    write_run("runs/debug", settings={"train": train | {"max_steps": 1, "learning_rate": 1e30}})
    write_run("runs/short", settings={"train": train | {"max_steps": 1}})
    write_run("runs/plugin", settings={"train": train, "plugins": {"topk": {"_target_": "mine.TopK"}}})

    differences = compare(capsys)["differences"]

    rows = table_rows()
    assert dict(zip(rows["run"][1:5], rows["plugin"][1:5], strict=True)) == {
        "train.learning_rate": "1",
        "train.seed": "1",
        "train.max_steps": "4",
        "plugins.topk._target_": "mine.TopK",
    }
    assert rows["debug"][1] == differences["settings"]["train.learning_rate"]["debug"] == "1e+30"


def test_only_a_page_of_ours_is_replaced(capsys):
    write_run("runs/a")
    assert main(["run=runs"]) == main(["run=runs"]) == 0

    Path("runs/report.html").write_text("<title>My own findings</title>")
    assert main(["run=runs"]) == 2
    assert "was not written by Tunewright" in capsys.readouterr().err
    assert Path("runs/report.html").read_text() == "<title>My own findings</title>"


def test_a_copy_without_weights_keeps_the_status_of_its_training():
    for name in ("a", "b"):
        write_run(f"sweep/{name}", swept={"train.seed": name})
    Path("sweep/multirun.yaml").touch()
    shutil.rmtree("sweep/a/model")

    jobs = answer("report", "run=sweep")["jobs"]

    assert sorted((job["status"], job["is_damaged"]) for job in jobs) == [("finished", False), ("finished", True)]
    assert answer("report", "run=sweep/a")["status"] == "finished"
