"""The `suspects` command, from a run or a file to the next run."""

import json
from pathlib import Path

import pytest

from recipes.data.history import prepare_rows_again
from recipes.evaluate.baselines.caveats import CORRECTED_TOO
from recipes.run_folder.opening import open_run
from tests.support.commands import answer, command, refusal
from tests.support.runs import train_here
from tests.support.spoilt import read_csv, tickets, write_csv
from tests.support.tiny import write_rows

pytestmark = pytest.mark.quick


def spoilt_tickets(labels=("billing", "delivery", "login")):
    rows = tickets(labels)
    rows[0]["label"] = labels[1]
    rows[4]["label"] = labels[2]
    return rows


def test_a_runs_suspects_are_reported_and_corrected_in_the_next_run(tiny_model, monkeypatch):
    write_csv("rows.csv", spoilt_tickets())
    write_csv("right.csv", tickets())
    before = Path("rows.csv").read_bytes()
    settings = [f"model.name={tiny_model}", "train.max_steps=1"]
    first = train_here("sft", *settings, "dataset.path=rows.csv")

    shown, _ = command("suspects", f"run={first.folder}", "to=my list.csv", "decision=accept")

    lines = read_csv("my list.csv")
    assert list(lines[0]) == ["text", "label", "source_row", "reason", "suggestion", "decision", "row_id"]
    assert {line["source_row"] for line in lines} == {"rows.csv, line 2", "rows.csv, line 6"}
    assert "Suspects: 2 of 45 rows" in shown
    assert "'dataset.corrections=my list.csv'" in shown
    assert lines[0]["reason"] in (first.folder / "report.html").read_text()
    assert Path("rows.csv").read_bytes() == before

    second = train_here("sft", *settings, "dataset.path=rows.csv", "dataset.corrections=my list.csv")
    by_hand = train_here("sft", *settings, "dataset.path=right.csv")
    assert second.folder != first.folder
    assert second.losses == by_hand.losses
    assert "rows corrected: 2" in (second.folder / "audit.json").read_text()

    assert CORRECTED_TOO in second.summary["worth"]["notes"]
    assert CORRECTED_TOO not in first.summary["worth"]["notes"]
    assert CORRECTED_TOO in answer("evaluate", f"run={second.folder}", "generate=0")["notes"]
    promise = [f"run={second.folder}", "dataset.path=right.csv", "to=sure.csv", "min_accuracy=0.9"]
    assert "corrected before any were held out" in refusal("predict", *promise)

    folder = second.folder.resolve()
    monkeypatch.chdir(folder)
    assert prepare_rows_again(open_run({"run": ".", "base": "", "allow_code": "false"})) is not None
    assert answer("suspects", "run=.", "to=again.csv")["suspects"] == 0
    assert [line["decision"] for line in read_csv("again.csv")] == ["accept", "accept"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "jsonl", "parquet"])
def test_every_kind_of_list_is_read_back_whatever_the_labels_and_columns_are_called(suffix):
    rows = [
        {"ask": row["text"], "team": row["label"], "Reason": "none", "decision": "later"}
        for row in spoilt_tickets(("007", "=A1", "日本"))
    ]
    write_csv("rows.csv", rows)
    data = ["dataset.path=rows.csv", "dataset.prompt={ask}", "dataset.completion={team}"]
    answer("suspects", *data, f"to=list.{suffix}", "decision=accept")

    result = answer("suspects", *data, f"dataset.corrections=list.{suffix}", "to=again.jsonl")

    lines = [json.loads(line) for line in Path("again.jsonl").read_text().splitlines()]
    decided = [(line["decision"], line["decision_2"], line["suggestion"]) for line in lines]
    assert decided == [("later", "accept", "007"), ("later", "accept", "=A1")]
    assert result["warnings"] == []


def test_copies_are_listed_once_and_rows_that_cannot_be_checked_are_counted():
    rows = spoilt_tickets()
    write_rows(Path("rows.jsonl"), [*rows, rows[0], "no row", {"text": "no label", "label": ""}])
    result = answer("suspects", "dataset.path=rows.jsonl", "to=list.csv")
    assert (result["rows"], result["suspects"], sum(result["left_out"].values())) == (48, 2, 2)
    assert "rows.jsonl, line 1, and 1 more alike" in [line["source_row"] for line in read_csv("list.csv")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["to=list.csv"], "name a run with run=DIR"),
        (["dataset.path=data/rows.csv"], "name the output with to=FILE"),
        (["dataset.path=data/rows.csv", "to=data/rows.csv"], "is never overwritten"),
        (["dataset.path=data", "to=data/list.csv"], "would be read as a part of data"),
        (["dataset.path=data/*.csv", "to=data/list.csv"], "would be read as a part of data"),
        (["dataset.path=book.txt", "to=list.csv"], "no row can be checked"),
        (["dataset.path=data", "to=list.csv", "dataset.eval_rows=3"], "is for training"),
    ],
)
def test_a_mistake_is_refused_and_writes_nothing(arguments, message):
    Path("data").mkdir()
    write_csv("data/rows.csv", tickets())
    Path("book.txt").write_text("Once upon a time.")
    assert message in refusal("suspects", *arguments)
    assert list(Path().rglob("list.csv")) == []
