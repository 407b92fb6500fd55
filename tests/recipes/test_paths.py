"""A path is a name before it is a pattern, and a run is no part of its own data."""

import shutil
from pathlib import Path

import pytest

from tests.support.commands import answer, command
from tests.support.runs import Result, assert_same_training, copy_as_unfinished, train_here
from tests.support.tiny import EXAMPLES, write_rows

SHORT = ["train.batch_size=4", "train.max_steps=2", "train.save_steps=1", "keep_optimizer=true"]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("started_in", "model", "data"),
    [
        ("data", "../base", "."),
        ("base", ".", "../data"),
        (".", "base", "data/d[1].jsonl"),
        ("data", "../base", "*.jsonl"),
    ],
)
def test_a_run_opens_from_anywhere(tiny_model, tmp_path, monkeypatch, started_in, model, data):
    home = tmp_path / "project [a]"
    shutil.copytree(tiny_model, home / "base")
    write_rows(home / "data" / "d[1].jsonl", EXAMPLES)
    monkeypatch.chdir(home / started_in)
    run = train_here("sft", f"model.name={model}", f"dataset.path={data}", *SHORT, f"output_dir={tmp_path / 'run'}")

    monkeypatch.chdir(tmp_path)
    loss = answer("evaluate", "run=run", "generate=0")["metrics"]["loss"]["tuned"]["value"]
    assert loss == pytest.approx(run.summary["eval_after"]["loss"], abs=1e-5)
    copy_as_unfinished("run", "begun", without="checkpoint-2")
    assert_same_training(train_here("sft", "resume=begun"), run)


def test_a_folder_is_named_as_typed_unless_it_is_quoted_twice(small_run, monkeypatch):
    monkeypatch.setenv("PLACE", "here")
    train_here("sft", *small_run["sft"], "output_dir=r/n${oc.env:PLACE}x")
    train_here("sft", *small_run["sft"], 'output_dir="r/n${oc.env:PLACE}x"')
    assert sorted(folder.name for folder in Path("r").iterdir()) == ["n${oc.env:PLACE}x", "nherex"]
    assert "finished already" in command("sft", "resume=r/n${oc.env:PLACE}x")[0]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("path", [".", "**/*.json*"])
def test_a_run_inside_its_data_folder_is_not_read_as_data(tiny_model, path):
    write_rows(Path("rows.jsonl"), EXAMPLES)
    same_command = [f"model.name={tiny_model}", f"dataset.path={path}", *SHORT]
    whole = train_here("sft", *same_command)
    answer("export", f"run={whole.folder}", "to=exported")
    copy_as_unfinished(whole.folder, "out", without="checkpoint-2")
    train_here("sft", *same_command, "output_dir=out")
    assert_same_training(Result(Path("out")), whole)
