"""A run is repeated on its own rows or not at all, and is found again after its project's folder has been renamed."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support.commands import answer, command, refusal
from tests.support.runs import Result, assert_same_training, copy_as_unfinished, train_here
from tests.support.tiny import EXAMPLES, LABELLED, write_rows

SHORT = ["train.batch_size=4", "train.max_steps=2"]


@pytest.mark.parametrize("repeat", [["resume=run", "fresh=true"], ["run/config.yaml", "train.seed=1"]])
def test_a_repeat_on_changed_rows_stops_and_gives_the_command_for_them(tiny_model, repeat):
    rows = write_rows(Path("rows.jsonl"), EXAMPLES[:8])
    train_here("sft", f"model.name={tiny_model}", f"dataset.path={rows}", *SHORT, "output_dir=run")
    write_rows(rows, EXAMPLES[:9])

    told = refusal("sft", *repeat, "output_dir=again")
    assert "its rows are no longer the same" in told
    assert not Path("again").exists()
    command("sft", *shlex.split(re.search(r"(?:recipes\.|tunewright )sft (.*)", told)[1]))
    assert Result(Path("again")).summary["data"]["rows_read"] == 9


@pytest.mark.parametrize("starts_in", ["new", "."])
def test_runs_go_on_after_their_projects_folder_is_renamed(tiny_model, tmp_path, monkeypatch, starts_in):
    shutil.copytree(tiny_model, "old/models/tiny")
    monkeypatch.chdir("old")
    rows = f"dataset.path={write_rows(Path('data/rows.jsonl'), LABELLED)}"
    train_here("sft", "model.name=models/tiny", rows, *SHORT, "output_dir=runs/sft")
    saving = ["train.save_steps=1", "keep_optimizer=true"]
    train_here("kto", "model.name=runs/sft", rows, *SHORT, *saving, "output_dir=runs/whole")
    copy_as_unfinished("runs/whole", "runs/kto", without="checkpoint-2")
    project = (tmp_path / "old").rename(tmp_path / "new")
    monkeypatch.chdir(tmp_path / starts_in)

    assert_same_training(train_here("kto", f"resume={project}/runs/kto"), Result(project / "runs/whole"))
    later = train_here("sft", f"model.name={project}/runs/kto", f"dataset.path={project}/data/rows.jsonl", *SHORT)
    assert later.summary["status"] == "finished"
    assert answer("evaluate", f"run={project}/runs/kto", "generate=0")["ok"]
