"""Every layout, on real CPU ranks, against one rank.

Starting ranks is slow, so each layout's ranks are started once and take all the cases in turn.
"""

import json
from pathlib import Path

import pytest

from recipes import UserError
from tests.support.commands import answer
from tests.support.forked import python
from tests.support.runs import (
    PLAIN_SGD,
    Result,
    assert_same_training,
    copy_as_unfinished,
    copy_of,
    plugin,
    reference,
    torchrun,
    train_here,
)
from tests.support.tiny import make_model

pytestmark = pytest.mark.processes
LAYOUTS = ["ddp", "fsdp", "zero2", "zero3"]
# 11 rows make steps of 5, 5 and 1, so that two ranks have no row in the last.
STEPS = ["train.batch_size=5", "train.micro_batch_size=1", "keep_optimizer=true"]
SGD = [*STEPS, *PLAIN_SGD]
EACH_EPOCH = ["train.num_train_epochs=2", "train.eval_strategy=epoch", "train.save_strategy=epoch"]
# Calling the highest loss the best makes sure that the best model is not the last.
KEEP_BEST = [
    *EACH_EPOCH,
    "train.load_best_model_at_end=true",
    "train.metric_for_best_model=nll",
    "train.greater_is_better=true",
]
ADAM = [
    *STEPS,
    "train.learning_rate=1e-3",
    "train.adam_epsilon=1e-4",
    "train.weight_decay=0.1",
    "train.max_steps=4",
    "train.save_steps=2",
    "curve_points=1",
]


def cases(layout, tied_model):
    """For each name, a recipe and its overrides."""
    stored_in_bf16 = f"model.name={tied_model}"
    every_layout = {
        "sft-lora": ["sft", *SGD, stored_in_bf16],
        "sft-full": ["sft", *SGD, stored_in_bf16, "adapter=none"],
        "dpo-lora": ["dpo", *SGD, *KEEP_BEST, *plugin("OwnMetrics"), "adapter.modules_to_save=[lm_head]"],
        "dpo-full": ["dpo", *SGD, "adapter=none"],
        "dora": ["sft", *SGD, "adapter=dora", "train.retain=0.5"],
        "best": ["sft", *SGD, "adapter=none", *KEEP_BEST, *plugin("OwnMetrics")],
        "adam": ["sft", *ADAM, "adapter=none", *plugin("CountShards")],
        "dpo-adam": ["dpo", *ADAM],
    }
    nf4 = {f"{recipe}-nf4": [recipe, *SGD, stored_in_bf16, "quantization=nf4"] for recipe in ("sft", "dpo")}
    return every_layout | (nf4 if layout != "zero3" else {})


@pytest.fixture(scope="session")
def tied_model(tmp_path_factory):
    """As most real models are stored: in 16 bits, and with the head tied to the embedding."""
    return make_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True, dtype="bfloat16")


def on_ranks(count, layout, small_run, runs):
    commands = [
        [recipe, *small_run[recipe], *overrides, f"parallel={layout}", f"output_dir={name}"]
        for name, (recipe, *overrides) in runs.items()
    ]
    return python(*torchrun(count), "-m", "tests.support.many_runs", json.dumps(commands))


def rewind(folder, to):
    """A copy of a finished run as it was when its first checkpoint had been taken."""
    copy_as_unfinished(folder, to, without="checkpoint-4")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_match_one_and_resume(layout, small_run):
    """SGD shows a wrongly scaled gradient, and Adam a state that is not restored."""
    runs = {"sft": ["sft", *SGD], "dpo": ["dpo", *SGD], "adam": ["sft", *ADAM, "adapter=none"]}
    on_ranks(2, layout, small_run, runs)
    rewind("adam", "resumed")
    assert "Continuing from" in on_ranks(2, layout, small_run, {"resumed": runs["adam"]}).stdout

    for name, (recipe, *overrides) in (runs | {"resumed": runs["adam"]}).items():
        two = Result(Path(name))
        assert (two.summary["parallel"], two.summary["world_size"]) == (layout, 2)
        assert_same_training(two, reference(recipe, *small_run[recipe], *overrides))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_matches_one_rank(layout, small_run, tied_model, subtests):
    runs = cases(layout, tied_model)
    one = {
        name: copy_of(reference(recipe, *small_run[recipe], *rest), Path("one", name))
        for name, (recipe, *rest) in runs.items()
    }
    runs["after-sft"] = ["dpo", *SGD, "model.name=one/sft-lora"]
    one["after-sft"] = train_here("dpo", *small_run["dpo"], *runs["after-sft"][1:])
    if layout != "ddp":
        runs["offload"], one["offload"] = [*runs["sft-full"], "parallel.offload=true"], one["sft-full"]
    in_bf16 = {f"bf16-{name}": [*runs[name], "precision=bf16"] for name in ("sft-lora", "dpo-full")}
    on_ranks(3, layout, small_run, runs | in_bf16)

    for name in runs:
        with subtests.test(name):
            result = Result(Path(name))
            assert (result.summary["parallel"], result.summary["world_size"]) == (layout, 3)
            assert_same_training(result, one[name])
            assert result.summary["eval_after"] == pytest.approx(one[name].summary["eval_after"], abs=1e-4)
            assert files_in(result.folder / "model") == files_in(one[name].folder / "model")

    for name in in_bf16:
        with subtests.test(name):
            result = Result(Path(name))
            assert result.losses == pytest.approx(one[name.removeprefix("bf16-")].losses, abs=0.03)
            assert {str(weight.dtype) for weight in result.weights.values()} == {"torch.float32"}

    with subtests.test("a user's metrics and callbacks"):
        best = Result(Path("best"))
        first, last = (step for step in best.metrics[1:] if "eval_loss" in step)
        assert (last["eval_nll"], last["eval_rows"]) == (pytest.approx(last["eval_loss"], abs=1e-5), 5)
        assert last["eval_hits"] == pytest.approx(last["eval_mean_token_accuracy"])
        assert best.summary["eval_after"]["loss"] == pytest.approx(first["eval_loss"])
        assert first["eval_loss"] > last["eval_loss"]
        assert len(list(best.folder.glob("epoch*"))) == 2 * 3

    with subtests.test("the curve, drift and a checkpoint"):
        for name in ("adam", "dpo-adam"):
            assert Result(Path(name)).summary["drift"] == pytest.approx(one[name].summary["drift"], abs=1e-4)
            scored = answer("evaluate", f"run={name}", "checkpoint=2", "generate=0")["metrics"]["loss"]["tuned"]
            assert scored["value"] == pytest.approx(one[name].metrics[2]["eval_loss"], abs=1e-4)

    with subtests.test("sharding is real"):
        whole = json.loads(Path("one/adam/held0.json").read_text())
        shares = {"ddp": (1, 1), "zero2": (1, 1 / 3)}.get(layout, (1 / 3, 1 / 3))
        for rank in range(3):
            held = json.loads(Path(f"adam/held{rank}.json").read_text())
            assert [held[part] / whole[part] for part in ("weights", "optimizer")] == pytest.approx(shares, abs=0.02)

    with subtests.test("resuming"):
        begun = ["adam", "dpo-adam", *([] if layout.startswith("zero") else ["one/adam", "one/dpo-adam"])]
        for folder in begun:
            rewind(folder, f"resumed/{folder}")
        on_ranks(3, layout, small_run, {f"resumed/{folder}": runs[Path(folder).name] for folder in begun})
        for folder in begun:
            assert_same_training(Result(Path("resumed", folder)), one[Path(folder).name])

    with subtests.test("resuming on one rank"):
        rewind("adam", "moved")
        command = ["sft", *small_run["sft"], *runs["adam"][1:], "output_dir=moved"]
        if layout.startswith("zero"):
            with pytest.raises(UserError, match=f"only with parallel={layout} on 3 ranks"):
                train_here(*command)
        else:
            assert_same_training(train_here(*command), one["adam"])


def files_in(folder):
    return sorted(file.name for file in folder.iterdir())
