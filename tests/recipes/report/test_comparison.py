"""`report` on a folder that has all sorts of runs below it."""

import json
from pathlib import Path

import pytest
import yaml

from recipes.report.__main__ import main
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
    for name in ("config.yaml", "audit.json", "summary.json", "metrics.jsonl", "curve.json"):
        Path("runs/damaged", name).write_text("[{\n")
    if is_sweep:
        Path("runs/multirun.yaml").touch()

    facts = compare(capsys)

    runs = {Path(run["output_dir"]).name: run for run in facts["jobs" if is_sweep else "runs"]}
    assert {name: run["place"] for name, run in runs.items()} == dict.fromkeys(runs) | {"good": 1}
    assert (len(runs), runs["newer"]["status"]) == (4, "unreadable")
    assert any(warning.startswith("damaged: config.yaml cannot be read") for warning in facts["warnings"])
    assert any("from a newer Tunewright" in warning for warning in facts["warnings"])


def test_only_a_page_of_ours_is_replaced(capsys):
    write_run("runs/a")
    assert main(["run=runs"]) == main(["run=runs"]) == 0

    Path("runs/report.html").write_text("<title>My own findings</title>")
    assert main(["run=runs"]) == 2
    assert "was not written by Tunewright" in capsys.readouterr().err
    assert Path("runs/report.html").read_text() == "<title>My own findings</title>"
