"""Under default settings nothing private becomes readable, public or runnable."""

import csv
import json
import os
import stat
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub.errors import HfHubHTTPError
from peft import AutoPeftModelForCausalLM

from recipes import RunError, UserError
from recipes.predict.formulas import is_formula
from recipes.system.permissions import current_umask
from tests.support.commands import answer, command, refusal
from tests.support.runs import reference, train_here
from tests.support.tiny import EXAMPLES, make_model, write_rows

pytestmark = pytest.mark.quick
SHOWN = ["+44 20 7946 0000", "+44 (0)20 7946 0000", "@bob", "@bob is it 2?", "- item", "- item (note)", "-1.5", "+5%"]
SHOWN += ["-", "--- a line", "-2e-5", "- buy 2 eggs\n- milk", "a=b", "@bob: wow!"]
SHOWN += ["- item(s)", "- call foo() first", '- Great! "Thanks"', "- a | b | wow!", "@bob hi! B2 is free"]
RUN = ["=1+1", " =A1", "\t=A1", "+1+1", "-2+3", "-A1", "+$B$2*2", "@SUM(1,2)", '+HYPERLINK("http://x","y")']
RUN += ["-2+3+cmd|' /C calc'!A0", '- WEBSERVICE ("http://x")', "+'file.xlsx'!A1", '-"a"&A1', "- a b+LOG10(2)"]
RUN += ["@now()", '- see webservice("http://x")', "- a sum(B:B)"]


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def readable_by_others(*places):
    files = [path for place in map(Path, places) for path in (place, *place.rglob("*")) if path.is_file()]
    assert files
    return [str(file) for file in files if file.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)]


def test_all_that_is_made_of_a_private_file_is_private(tiny_model, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").resolve())
    write_rows(Path("secret.jsonl"), EXAMPLES).chmod(0o600)
    train_here("sft", f"model.name={tiny_model}", "dataset.path=secret.jsonl", "output_dir=runs/run")
    command("evaluate", "run=runs/run", "max_new_tokens=2")
    command("report", "run=runs/run")
    command("export", "run=runs/run", "to=merged")
    train_here("sft", "model.name=runs/run", "train.max_steps=1", "output_dir=runs/later")
    assert readable_by_others("runs", "merged", *Path("cache").glob("*/*/*/")) == []
    assert Path("runs").stat().st_mode & stat.S_IROTH
    assert current_umask() == 0o022


def test_no_part_of_a_token_is_kept_where_a_long_example_is_cut():
    model = make_model(Path("long"), max_position_embeddings=4096)
    token = "hf_" + "SECRET" * 6
    rows = [{"prompt": f"row {n}", "completion": f"{'a' * 680} {token} {'b' * 1600}"} for n in range(2)]
    data = [f"dataset.path={write_rows(Path('rows.jsonl'), rows)}", "dataset.max_length=4096"]
    train_here("sft", f"model.name={model}", *data, "train.max_steps=1", "output_dir=run")
    for file in ("audit.json", "report.html"):
        assert "characters not shown" in Path("run", file).read_text()
        assert "SECRET" not in Path("run", file).read_text()


def test_a_public_run_stays_public_until_private_rows_come_into_it(small_run):
    train_here("sft", *small_run["sft"], "output_dir=run")
    assert readable_by_others("run/report.html")
    write_rows(Path("secret.jsonl"), EXAMPLES).chmod(0o600)
    for name, more in (("evaluate", []), ("predict", ["to=out.csv"])):
        command(name, "run=run", "dataset.path=secret.jsonl", "max_new_tokens=2", *more)
    command("report", "run=run")
    assert readable_by_others("run/report.html", "run/evaluations", "out.csv") == []


@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_no_file_of_a_model_names_a_folder_of_this_machine(small_run, adapter, tmp_path):
    base = make_model(tmp_path / "models" / "tiny")
    run = train_here("sft", *small_run["sft"], f"model.name={base}", f"adapter={adapter}")
    command("export", f"run={run.folder}", "to=merged")
    for file in (*(run.folder / "model").iterdir(), *Path("merged").iterdir()):
        assert tmp_path.parent.name.encode() not in file.read_bytes(), file
    if adapter == "lora":
        AutoPeftModelForCausalLM.from_pretrained(run.folder / "model")


def test_a_base_on_another_branch_of_the_file_system_is_named_by_its_last_folder(small_run, monkeypatch, tmp_path):
    monkeypatch.chdir("/")
    for more, expected in (([], "./tiny"), (["model.public_name=owner/base"], "owner/base")):
        run = train_here("sft", *small_run["sft"], *more, f"output_dir={tmp_path / expected}")
        config = json.loads((run.folder / "model/adapter_config.json").read_text())
        assert config["base_model_name_or_path"] == expected


def test_a_kernel_that_a_models_config_names_needs_consent(small_run):
    config = make_model(Path("base")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "someone/kernel"}))
    for recipe, key in (("sft", "model.name"), ("distill", "teacher.name")):
        with pytest.raises(UserError, match=r"names a kernel.*model.trust_remote_code=true"):
            train_here(recipe, *small_run["sft"], f"{key}=base")
    assert "names a kernel" in refusal("evaluate", f"run={reference('sft', *small_run['sft']).folder}", "against=base")


@pytest.fixture
def hub(monkeypatch):
    api = mock.create_autospec(huggingface_hub.HfApi, instance=True)
    api.create_repo.side_effect = lambda name, **_: SimpleNamespace(repo_id=f"me/{name.removeprefix('me/')}")
    monkeypatch.setattr("huggingface_hub.HfApi", lambda: api)
    return api


def test_a_pushed_run_is_private_has_the_runs_name_and_holds_only_the_model(small_run, hub):
    train_here("sft", *small_run["sft"], "train.push_to_hub=true", "train.save_steps=1", "output_dir=tickets")
    assert hub.create_repo.call_args_list[0] == mock.call("tickets", private=True)
    hub.upload_folder.assert_called_once_with(repo_id="me/tickets", folder_path=Path("tickets/model"), revision=None)


def test_a_failed_run_is_not_pushed_and_a_public_repository_takes_consent(noise, hub):
    with pytest.raises(RunError, match="far worse"):
        train_here(
            "sft", *noise, "train.push_to_hub=true", "adapter=none", "train.max_steps=4", "train.learning_rate=3"
        )
    hub.upload_folder.assert_not_called()

    def existing(name, *, private, exist_ok=False):
        if not exist_ok:
            raise HfHubHTTPError("exists", response=mock.Mock(status_code=409))
        return SimpleNamespace(repo_id=name)

    hub.create_repo.side_effect, hub.model_info.return_value = existing, SimpleNamespace(private=False, siblings=[])
    settings = [*noise, "train.max_steps=1", "train.push_to_hub=true", "train.hub_model_id=me/mine"]
    with pytest.raises(UserError, match="exists and is public"):
        train_here("sft", *settings)
    train_here("sft", *settings, "train.hub_private_repo=false")
    hub.upload_folder.assert_called_once()

    hub.model_info.return_value = SimpleNamespace(private=True, siblings=[SimpleNamespace(rfilename="a.safetensors")])
    with pytest.raises(UserError, match="holds a model already"):
        train_here("sft", *settings[:-1], "output_dir=out")


def test_only_cells_that_a_spreadsheet_would_run_are_guarded(small_run):
    assert [text for text in SHOWN if is_formula(text)] == [text for text in RUN if not is_formula(text)] == []
    rows = write_rows(Path("in.jsonl"), [{"prompt": "red", "note": text} for text in (*SHOWN, *RUN)])
    run = reference("sft", *small_run["sft"]).folder
    answer("predict", f"run={run}", f"dataset.path={rows}", "to=out.csv", "max_new_tokens=1")
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["note"] for row in csv.DictReader(file)] == [*SHOWN, *(f"'{text}" for text in RUN)]
