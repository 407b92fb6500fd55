"""What may and may not differ when a run is continued, and what a folder is trusted with."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import yaml

from recipes import RunError, UserError
from tests.support.commands import answer
from tests.support.runs import Result, assert_same_training, copy_as_unfinished, copy_of, plugin, reference, train_here
from tests.support.tiny import EXAMPLES, write_rows

pytestmark = pytest.mark.quick
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="session")
def command(tiny_model, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("resume") / "rows.jsonl", EXAMPLES)
    return [
        f"model.name={tiny_model}",
        f"dataset.path={rows}",
        "train.batch_size=4",
        "train.max_steps=4",
        "train.save_steps=2",
        "keep_optimizer=true",
    ]


@pytest.fixture
def unfinished(command):
    """`run` is `whole` as it was after two steps."""
    whole = copy_of(reference("sft", *command), "whole")
    copy_as_unfinished("whole", "run", without="checkpoint-4")
    return whole


def edit(folder, change):
    """Rewrite a run's config.yaml, after calling `change` on its content."""
    record = yaml.safe_load(Path(folder, "config.yaml").read_text())
    change(record)
    Path(folder, "config.yaml").write_text(yaml.safe_dump(record))


def test_the_folder_alone_continues_a_run_from_anywhere(unfinished, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir("whole/logs")
    assert_same_training(train_here("sft", f"resume={tmp_path / 'run'}", "train.micro_batch_size=1"), unfinished, 1e-5)
    assert "Continuing from" in capsys.readouterr().out


def test_config_yaml_repeats_a_run_exactly(command):
    first = train_here("sft", *command, "adapter.dropout=0.1", "dataset.system_prompt=${cost} 5", "output_dir=run")
    again = train_here("sft", "resume=run", "fresh=true")
    assert again.folder.name == "run-2"
    assert_same_training(again, first, tolerance=0)


def test_an_unfinished_run_may_be_made_longer_and_a_finished_one_stays(unfinished):
    assert [step["step"] for step in train_here("sft", "resume=run", "train.max_steps=6").metrics] == list(range(7))
    with pytest.raises(UserError, match=r"(?s)finished run.*max_steps was 4, and is 6"):
        train_here("sft", "resume=whole", "train.max_steps=6")


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("train.learning_rate=0.5", "train.learning_rate was 0.001, and is 0.5"),
        ("adapter.r=4", "adapter.r was 16, and is 4"),
        ("train.max_steps=1", "train.max_steps was 4, and is 1"),
        ("output_dir=other", "continues in its own folder"),
        ("train.save_only_model=true", "no run can continue from"),
        ("dataset.max_rows=9", "the tokenized rows differ"),
    ],
)
def test_a_change_to_the_result_is_refused_and_shown(change, shown, unfinished):
    with pytest.raises(UserError, match=shown):
        train_here("sft", "resume=run", change)


def test_changed_data_is_refused(command):
    rows = write_rows(Path("rows.jsonl"), EXAMPLES)
    train_here("sft", *command, f"dataset.path={rows}", "output_dir=whole")
    copy_as_unfinished("whole", "run", without="checkpoint-4")
    write_rows(rows, EXAMPLES[::-1])
    with pytest.raises(UserError, match="the tokenized rows differ"):
        train_here("sft", "resume=run")


def test_a_newer_format_another_recipe_and_a_stranger_are_refused_by_name(unfinished, command):
    with pytest.raises(UserError, match=r"is a run of recipes\.sft"):
        train_here("dpo", "resume=run")
    with pytest.raises(UserError, match="is not a run's folder"):
        train_here("sft", "resume=run/logs")
    edit("run", lambda record: record["run"].update(format_version=2))
    for overrides in (["resume=run"], [*command, "output_dir=run"]):
        with pytest.raises(UserError, match="format version 2, from a newer"):
            train_here("sft", *overrides)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda record: record["plugins"].update(speed={"_target_": "theirs.Plugin"}), "the plugin theirs.Plugin"),
        (lambda record: record["model"].update(trust_remote_code=True), "model.trust_remote_code=True"),
        (lambda record: record["train"].update(push_to_hub=True), "train.push_to_hub=True"),
        (lambda record: Path("run/checkpoints/checkpoint-2/model_states.pt").touch(), "DeepSpeed's pickled state"),
    ],
)
def test_a_folders_code_runs_only_if_it_is_allowed(change, named, unfinished):
    Path("theirs.py").write_text("open('ran', 'w')")
    edit("run", change)
    edit("run", lambda record: record.update(allow_code=True))
    with pytest.raises(UserError, match=rf"{named}.*allow_code=true"):
        train_here("sft", "resume=run")
    assert not Path("ran").exists()


def test_an_allowed_plugin_comes_back(command):
    first = train_here("sft", *command, *plugin("Mishap"), "output_dir=run")
    assert train_here("sft", "resume=run", "allow_code=true").summary == first.summary


def test_starting_from_a_run_resolves_and_imports_nothing_of_it(unfinished, small_run):
    def tamper(record):
        record["plugins"]["theirs"] = {"_target_": "theirs.Plugin"}
        record["model"]["trust_remote_code"] = True
        record["dataset"]["system_prompt"] = "${oc.env:HOME}"

    edit("whole", tamper)
    later = yaml.safe_load(
        (train_here("dpo", *small_run["dpo"], "model.name=whole").folder / "config.yaml").read_text()
    )
    assert (later["dataset"]["system_prompt"], later["model"]["trust_remote_code"]) == ("${oc.env:HOME}", False)
    assert "theirs" not in later["plugins"]


def test_a_lost_model_is_written_again_unless_it_is_a_best_one_that_is_damaged(command):
    best = ["train.load_best_model_at_end=true", "train.eval_strategy=steps", "train.eval_steps=2"]
    run = [*command, *best, "train.learning_rate=1e-2", "train.metric_for_best_model=loss"]
    results = [
        train_here("sft", *run, f"train.greater_is_better={way}", f"output_dir={way}") for way in ("true", "false")
    ]
    early = next(
        one for one in results if one.summary["eval_after"]["loss"] == pytest.approx(one.metrics[2]["eval_loss"])
    )
    weights = early.weights
    shutil.rmtree(early.folder / "model")
    torch.testing.assert_close(train_here("sft", f"resume={early.folder}").weights, weights)
    shutil.rmtree(early.folder / "model")
    (early.folder / "checkpoints/checkpoint-2/adapter_model.safetensors").write_bytes(b"")
    with pytest.raises(RunError, match="the best model"):
        train_here("sft", f"resume={early.folder}")


def test_a_folder_that_cannot_be_written_is_named(command):
    Path("file").touch()
    with pytest.raises(UserError, match="cannot write to file/run"):
        train_here("sft", *command, "output_dir=file/run")


def test_checkpoints_come_by_the_clock_and_only_the_last_two_stay(command, monkeypatch):
    def kept(*overrides):
        folder = train_here("sft", *command, "train.save_steps=0", "fresh=true", *overrides).folder
        return sorted(one.name for one in folder.glob("checkpoints/checkpoint-*"))

    assert kept() == ["checkpoint-4"]
    monkeypatch.setattr("recipes.training.checkpoint_timer._WORK_PER_SAVE", 0)
    assert kept("checkpoint_minutes=1e-9") == ["checkpoint-3", "checkpoint-4"]


@pytest.mark.parametrize("step", [2, 4])
def test_one_bad_step_is_skipped(step, command, capsys):
    Path("mishap").write_text(f"nan stepping {step}")
    result = train_here("sft", *command, *plugin("Mishap"))
    assert f"the loss of step {step} is not finite" in capsys.readouterr().out
    assert all(weight.isfinite().all() for weight in result.weights.values())
    assert result.summary["train_loss"] > 0


def test_steps_that_stay_bad_stop_the_run_and_displace_no_checkpoint(command):
    Path("mishap").write_text("nan stepping 2 3 4")
    run = [*command, *plugin("Mishap"), "train.save_steps=1", "train.max_steps=9", "dataset.eval_fraction=0"]
    with pytest.raises(RunError, match="loss of step 4 is not finite, with rows 13, 14, 15, 16"):
        train_here("sft", *run, "train.train_sampling_strategy=sequential", "output_dir=run")
    assert [one.name for one in Path("run").glob("checkpoints/checkpoint-*")] == ["checkpoint-1"]


def test_a_run_without_a_gradient_stops_at_once(command):
    Path("mishap").write_text("zero stepping 1")
    with pytest.raises(UserError, match="every gradient is zero"):
        train_here("sft", *command, *plugin("Mishap"))


@pytest.fixture
def format_1(tmp_path):
    """A base model, its rows, and a finished and an interrupted run, as the first release wrote them."""
    with tarfile.open(FIXTURES / "format_1.tar.gz") as archive:
        archive.extractall(filter="data")
    edit("finished", lambda record: record["run"].update(base_model=str(tmp_path / "base")))


def test_a_finished_run_of_format_1_opens(format_1, small_run):
    assert train_here("sft", "resume=finished", "fresh=true").losses == pytest.approx(
        Result(Path("finished")).losses, abs=1e-5
    )
    later = train_here("dpo", *small_run["dpo"], "model.name=finished")
    assert later.weights.keys() == Result(Path("finished")).weights.keys()


def test_a_finished_run_of_format_1_is_scored_and_exported(format_1):
    loss = answer("evaluate", "run=finished", "generate=0")["metrics"]["loss"]["tuned"]["value"]
    assert loss == pytest.approx(Result(Path("finished")).summary["eval_after"]["loss"], abs=1e-5)
    assert answer("export", "run=finished")["logit_difference"] < 1e-4


def test_an_interrupted_run_of_format_1_continues(format_1, capsys):
    assert json.loads(Path("interrupted/summary.json").read_text())["status"] == "interrupted"
    assert_same_training(train_here("sft", "resume=interrupted"), Result(Path("finished")), tolerance=1e-5)
    assert "Continuing from interrupted/checkpoints/checkpoint-" in capsys.readouterr().out
