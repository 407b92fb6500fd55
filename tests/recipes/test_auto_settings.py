"""The batch size, the epochs and the learning rate that a run chooses, and what it keeps of them."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import yaml

from recipes.config.recipes import find_recipe
from recipes.pipeline.checks import check_without_devices
from recipes.pipeline.preparation import settled_rows
from tests.support.commands import command, refusal
from tests.support.runs import Result, assert_same_training, compose_run, copy_as_unfinished, copy_of, train_here
from tests.support.tiny import PAIRS, WORDS, make_model, words, write_rows

pytestmark = pytest.mark.quick
NONE_HELD_OUT = "dataset.eval_fraction=0"


def free_text(count):
    return [{"prompt": f"#{n}", "completion": f"{n} {words(n, 14)}"} for n in range(count)]


def rows_for(recipe, count):
    more = {"dpo": {"chosen": "sun", "rejected": "moon"}, "kto": {"completion": "sun"}, "grpo": {}}
    if recipe not in more:
        return free_text(count)
    rows = [{"prompt": f"#{n}"} | more[recipe] for n in range(count)]
    return [row | {"label": n % 2 == 0} for n, row in enumerate(rows)] if recipe == "kto" else rows


@pytest.fixture
def chosen(tiny_model):
    def batch_epochs_and_rate(rows, *overrides, recipe="sft", model=tiny_model):
        file = rows if isinstance(rows, Path) else write_rows(Path("rows.jsonl"), rows)
        rewards = ["rewards=length:3"] if recipe == "grpo" else []
        arguments = [f"model.name={model}", f"dataset.path={file}", NONE_HELD_OUT, *rewards, *overrides]
        found = find_recipe(recipe)
        start, plugins = check_without_devices(found, compose_run(found, arguments))
        config, _ = settled_rows(found, start, start.resolve(), plugins)
        return config.train.batch_size, config.train.num_train_epochs, config.learning_rate

    return batch_epochs_and_rate


def record_of(result):
    return yaml.safe_load((result.folder / "config.yaml").read_text())


@pytest.mark.parametrize(
    ("recipe", "rows", "expected"),
    [
        ("sft", 60, (4, 2, 1e-3)),
        ("sft", 400, (4, 1, 1e-3)),
        ("sft", 800, (8, 1, 1e-3)),
        ("sft", 6400, (16, 1, 1e-3)),
        ("dpo", 240, (4, 2, 2.5e-4)),
        ("dpo", 40, (4, 3, 2.5e-4)),
        ("dpo", 6400, (16, 1, 1.3e-4)),
        ("kto", 300, (8, 3, 1e-4)),
        ("grpo", 48, (4, 4, 2.5e-4)),
        ("grpo", 1600, (8, 1, 1.3e-4)),
    ],
)
def test_they_follow_from_the_method_and_the_number_of_rows(chosen, recipe, rows, expected):
    batch_size, epochs, rate = chosen(rows_for(recipe, rows), recipe=recipe)
    assert (batch_size, epochs) == expected[:2]
    assert rate == pytest.approx(expected[2], rel=0.1)  # it is rounded to two digits


@pytest.mark.parametrize(
    ("reply", "epochs"),
    [
        (lambda n: words(n % 3, 14), 8),
        (lambda n: str(n), 8),
        (lambda n: json.dumps({"number": n, "words": words(n, 9)}), 8),
        (lambda n: f"```json\n{json.dumps({'number': n, 'words': words(n, 9)})}\n```", 8),
        (lambda n: json.dumps({"number": n, "story": words(n, 130)}), 2),
        (lambda n: f"{n} {words(n, 14)}", 2),
    ],
    ids=["long labels", "short answers", "fields", "fenced fields", "long JSON", "free text"],
)
def test_exact_replies_get_more_epochs_than_free_text(chosen, reply, epochs):
    assert chosen([{"prompt": f"#{n}", "completion": reply(n)} for n in range(120)])[1] == epochs


def test_the_shape_of_a_file_plays_no_part(chosen):
    rows = [(f"{n} {words(n, 3)}", WORDS[n % 4]) for n in range(120)]
    Path("table.csv").write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
    pairs = [{"prompt": text, "completion": label} for text, label in rows]
    chats = [
        {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": label}]}
        for text, label in rows
    ]
    assert chosen(Path("table.csv")) == chosen(pairs) == chosen(chats) == (4, 8, 1e-3)


@pytest.mark.parametrize("override", ["train.seed=1", "train.batch_size=64", "train.packing=true"])
def test_a_large_file_gets_one_epoch_however_few_its_steps(chosen, override):
    assert chosen([{"prompt": f"#{n}", "completion": str(n)} for n in range(1000)], override)[1] == 1


def test_a_large_file_of_labels_gets_100_steps_of_a_large_batch(chosen):
    labels = [{"prompt": f"#{n}", "completion": WORDS[n % 4]} for n in range(1000)]
    assert chosen(labels)[:2] == (4, 1)
    assert chosen(labels, "train.batch_size=50")[:2] == (50, 5)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("adapter=none", (4, 2, 1e-4)),
        ("adapter.alpha=128", (4, 2, 5e-4)),
        ("adapter.alpha=8", (4, 2, 1e-3)),
        ("adapter.use_rslora=true", (4, 2, 5e-4)),
        ("train.learning_rate=3e-5", (4, 2, 3e-5)),
        ("default_learning_rate.adapter=3e-5", (4, 2, 3e-5)),
        ("train.batch_size=1", (1, 1, 1e-3)),
        ("train.num_train_epochs=7", (4, 7, 1e-3)),
        ("train.micro_batch_size=1", (4, 2, 1e-3)),
    ],
)
def test_what_the_user_gives_stands_and_the_rest_is_chosen(chosen, override, expected):
    assert chosen(free_text(120), override) == expected


def test_a_wider_model_gets_a_lower_rate(chosen):
    wide = make_model(Path("wide"), hidden_size=1024, num_hidden_layers=1)
    assert chosen(free_text(120), model=wide)[2] == 8e-4


@pytest.mark.parametrize(("losses", "rate"), [("sigmoid", 2.5e-5), ("ipo", 2.5e-5), ("[ipo,sft]", 2.5e-4)])
def test_dpo_without_the_sft_term_gets_a_lower_rate(chosen, losses, rate):
    assert chosen(rows_for("dpo", 240), f"train.loss_type={losses}", recipe="dpo")[2] == rate


def test_a_trl_file_and_a_named_loss_get_no_added_term():
    Path("trl.yaml").write_text("model_name_or_path: base\ndataset_name: rows.jsonl\n")

    def config(*arguments):
        return compose_run(find_recipe("dpo"), arguments)

    assert config().trainer_settings["loss_type"] == ["sigmoid", "sft"]
    assert config("train.loss_type=ipo").trainer_settings["loss_type"] == ["ipo"]
    of_trl = config("trl.yaml")
    assert of_trl.trainer_settings["loss_type"] == ["sigmoid"]
    assert (of_trl.learning_rate, of_trl.train.batch_size, of_trl.train.num_train_epochs) == (1e-6, 8, 3)


def test_weights_for_one_loss_are_refused_with_the_default_losses(small_run):
    assert "which is [sigmoid,sft]" in refusal("dpo", *small_run["dpo"], "train.loss_weights=[2]")


def test_the_panel_gives_each_with_its_reason_and_the_run_stores_them(tiny_model):
    rows = write_rows(Path("rows.jsonl"), free_text(10))
    printed, _ = command("sft", f"model.name={tiny_model}", f"dataset.path={rows}", "output_dir=run")
    record, panel = record_of(Result(Path("run"))), re.sub(r"[\s│|]+", " ", printed)

    reasons = record["run"]["auto_settings"]
    assert f"batch size 4 rows ({reasons['train.batch_size']})" in panel
    assert f"steps 4, in 2 epochs ({reasons['train.num_train_epochs']})" in panel
    assert "learning rate 0.001 (the usual 0.0004, times 2.5 for a hidden size of 64)" in panel
    assert [record["train"][key] for key in ("batch_size", "num_train_epochs", "learning_rate")] == [4, 2, 1e-3]


def test_a_resumed_run_keeps_its_settings_and_a_repeat_chooses_again(tiny_model, monkeypatch):
    rows = write_rows(Path("rows.jsonl"), PAIRS)
    saving = ["train.save_steps=2", "keep_optimizer=true", "output_dir=whole"]
    whole = train_here("dpo", f"model.name={tiny_model}", f"dataset.path={rows}", *saving)
    copy_as_unfinished("whole", "cut", without=f"checkpoint-{whole.summary['steps']}")
    with monkeypatch.context() as upgrade:
        upgrade.setattr("recipes.planning.auto_settings._LARGEST_WIDTH_FACTOR", 1.0)
        continued = train_here("dpo", "resume=cut")
    assert_same_training(continued, whole, 1e-6)
    assert record_of(continued)["run"]["auto_settings"] == record_of(whole)["run"]["auto_settings"]

    for name, repeat in (("by-file", ["cut/config.yaml"]), ("by-folder", ["resume=cut", "fresh=true"])):
        command("dpo", *repeat, "adapter.alpha=128", f"output_dir={name}")
        assert record_of(Result(Path(name)))["train"]["learning_rate"] == pytest.approx(1.25e-4, rel=0.1)


@pytest.mark.parametrize(
    ("recipe", "file", "save_steps", "folder"),
    [("dpo", "pairs.jsonl", 2, "dpo-base-pairs-3d258434"), ("sft", "labels.csv", 10, "sft-base-labels-21634db2")],
)
def test_a_released_run_ends_under_that_releases_defaults(recipe, file, save_steps, folder):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "format_1_auto.tar.xz") as archive:
        archive.extractall(filter="data")
    run = Path("runs", folder)
    whole = copy_of(Result(run), "whole")
    same_command = ["model.name=base", f"dataset.path={file}", "adapter.r=2", f"train.save_steps={save_steps}"]

    for arguments in (same_command, [f"resume={run}"]):
        (run / "summary.json").unlink()
        shutil.rmtree(run / "model")
        shutil.rmtree(run / "checkpoints" / f"checkpoint-{whole.summary['steps']}")
        continued = train_here(recipe, *arguments, "keep_optimizer=true")
        assert continued.folder == run.resolve()
        assert_same_training(continued, whole, 1e-5)
