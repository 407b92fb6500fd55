"""Runs of release 0.1.0 whose rows and replies today's defaults would treat otherwise."""

import shutil
import tarfile
from pathlib import Path

import pytest
import yaml

from recipes.config.recipes import find_recipe
from recipes.data.history import prepare_rows_again
from recipes.run_folder.opening import open_run
from recipes.run_folder.prompts import read_prompts
from tests.support.runs import Result, assert_same_training, compose_run, copy_of, train_here
from tests.support.tiny import write_rows

pytestmark = pytest.mark.quick
# Replies are cut, test.jsonl shares rows with rows.jsonl, and the base model has never learnt its end token.
COMMAND = [
    "model.name=base",
    "dataset.path=rows.jsonl",
    "dataset.eval_path=test.jsonl",
    "dataset.max_length=20",
    "adapter.r=2",
    "train.batch_size=4",
    "train.max_steps=4",
    "train.save_steps=2",
    "train.learning_rate=1e-2",
]
GRPO_SETTINGS = [
    'rewards=["regex:[a-m]"]',
    "train.max_completion_length=3",
    "train.num_generations=3",
    "output_dir=grpo",
]
FOLDERS = {"sft": Path("runs/sft-base-rows-a9ddfd42"), "grpo": Path("grpo")}
COMMANDS = {"sft": COMMAND, "grpo": COMMAND + GRPO_SETTINGS}


@pytest.fixture(autouse=True)
def _unpacked():
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "format_1_defaults.tar.xz") as archive:
        archive.extractall(filter="data")


def interrupt(folder):
    """Make a finished run look as if it had been killed after its checkpoint at step 2."""
    (folder / "summary.json").unlink()
    for name in ("model", "checkpoints/checkpoint-4"):
        shutil.rmtree(folder / name)


@pytest.mark.parametrize("recipe", ["sft", "grpo"])
def test_an_unfinished_run_ends_as_the_release_would_have_ended_it(recipe, capsys):
    folder = FOLDERS[recipe]
    whole = copy_of(Result(folder), "whole")
    for arguments in ([f"resume={folder}"], COMMANDS[recipe]):  # the second time, today's code has written its record
        interrupt(folder)
        continued = train_here(recipe, *arguments, "keep_optimizer=true")
        assert f"Continuing from {folder}/checkpoints/checkpoint-2" in capsys.readouterr().out
        assert_same_training(continued, whole, 1e-5)


def test_the_same_command_finds_its_run_and_fresh_takes_todays_defaults(capsys):
    assert train_here("sft", *COMMAND).folder == FOLDERS["sft"].resolve()
    assert "finished already" in capsys.readouterr().out
    interrupt(FOLDERS["sft"])
    assert train_here("sft", *COMMAND).folder == FOLDERS["sft"].resolve()
    for more in ("fresh=true", "train.seed=1"):
        new = train_here("sft", *COMMAND, more)
        assert new.summary["data"]["truncated"] == 0
        assert yaml.safe_load((new.folder / "config.yaml").read_text())["run"]["added_token_ids"] == [3]


def test_a_run_from_before_the_split_covered_the_classes_keeps_its_rows():
    write_rows(Path("labels.jsonl"), [{"text": f"#{n}", "label": f"c{n % 6}"} for n in range(40)])
    command = ["model.name=base", "dataset.path=labels.jsonl", "train.max_steps=4", "train.save_steps=2"]
    folder = train_here("sft", *command, "dataset.stratify=false", "keep_optimizer=true").folder
    stored = yaml.safe_load((folder / "config.yaml").read_text())
    del stored["dataset"]["stratify"]
    stored["run"]["defaults_version"] = 2
    held_out = list(read_prompts(folder).held_out)
    whole = copy_of(Result(folder), "whole")

    for arguments in (command, [f"resume={folder}"]):
        (folder / "config.yaml").write_text(yaml.safe_dump(stored))
        run = open_run({"run": str(folder), "base": "", "allow_code": "false"})
        assert list(prepare_rows_again(run).prompts.held_out) == held_out
        interrupt(folder)
        continued = train_here("sft", *arguments, "keep_optimizer=true")
        assert continued.folder == folder
        assert_same_training(continued, whole, 1e-5)
    assert list(read_prompts(train_here("sft", *command, "fresh=true").folder).held_out) != held_out


def test_a_trl_file_keeps_what_trl_does():
    Path("trl.yaml").write_text("model_name_or_path: base\ndataset_name: rows.jsonl\n")
    config = compose_run(find_recipe("grpo"), ["trl.yaml"])
    assert (config.final_weights, config.dataset.long_replies, config.dataset.eval_overlap) == ("last", "cut", "keep")
    assert (config.model.train_end_token, config.trainer_settings["mask_truncated_completions"]) == (False, False)
