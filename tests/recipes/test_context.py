"""Ranks that share each row, and replicas of a sharded model, against one rank."""

import json
import re
import shutil
from pathlib import Path

import pytest

from recipes import UserError
from recipes.distributed.launcher import Launcher
from tests.support.commands import answer, refusal
from tests.support.families import make_published
from tests.support.fast import FAMILIES, as_plain
from tests.support.forked import python
from tests.support.runs import PLAIN_SGD, Result, assert_same_training, forecast, plugin, torchrun, train_here
from tests.support.tiny import make_model, words, write_rows

# 11 rows of odd and even lengths make steps of 5, 5 and 1.
STEPS = ["train.batch_size=5", "train.save_steps=2", "train.eval_strategy=steps", "train.eval_steps=1"]
SGD = [*STEPS, *PLAIN_SGD]
ADAM = [*STEPS, "train.learning_rate=1e-3", "train.adam_epsilon=1e-4"]


def on_ranks(count, jobs, small_run, subtests):
    """Each job is a recipe, what decides its result, and how it is laid out."""
    commands = [
        [recipe, *small_run[recipe], *what, *how, "parallel.stall_timeout=90", f"output_dir={name}"]
        for name, (recipe, what, how) in jobs.items()
    ]
    python(*torchrun(count), "-m", "tests.support.many_runs", json.dumps(commands))
    for name, (recipe, what, how) in jobs.items():
        with subtests.test(name):
            ours = Result(Path(name))
            assert_same_training(ours, train_here(recipe, *small_run[recipe], *what))
            asked = dict(re.findall(r"parallel\.(\w+)=(\d)", " ".join(how)))
            assert {key: str(ours.summary[key]) for key in asked} == asked
            assert ("context parallelism" in ours.summary["fast_path"]["on"]) == ("context" in asked)


def begun(name, recipe, small_run):
    """A run of one rank that was stopped after its second step."""
    train_here(recipe, *small_run[recipe], *ADAM, f"output_dir={name}")
    return stopped(name)


def stopped(name):
    Path(name, "summary.json").unlink()
    for folder in ("model", "checkpoints/checkpoint-3"):
        shutil.rmtree(Path(name, folder))
    return name


def windowed():
    return (
        f"model.name={make_model(Path('gemma'), 'gemma3_text', **FAMILIES['gemma3_text'] | {'num_key_value_heads': 1})}"
    )


@pytest.mark.processes
def test_two_ranks_that_share_each_row_match_one(small_run, subtests):
    ddp = ["parallel=ddp", "parallel.context=2"]
    jobs = {
        "sft": ("sft", [*SGD, *plugin("OwnMetrics"), "train.micro_batch_size=1"], ddp),
        "dpo": ("dpo", SGD, ddp),
    }
    on_ranks(2, jobs, small_run, subtests)


@pytest.mark.slow
@pytest.mark.processes
def test_shared_rows_match_one_rank_with_windows_sinks_shards_and_a_resume(small_run, subtests):
    ddp, fsdp = ([f"parallel={layout}", "parallel.context=2"] for layout in ("ddp", "fsdp"))
    window, sinks = windowed(), f"model.name={make_published(Path('gpt-oss'), 'gpt_oss')}"
    jobs = {
        "window": ("sft", [*SGD, window, "adapter=none", "train.packing=true"], fsdp),
        "dpo-window": ("dpo", [*SGD, window, "quantization=nf4"], fsdp),
        "dpo-full": ("dpo", [*SGD, "adapter=none", "train.activation_checkpointing=true"], ddp),
        "sinks": ("sft", [*SGD, sinks, "adapter=none", "train.router_aux_loss_coef=0"], ddp),
        "logits": ("sft", [*SGD, "train.label_smoothing_factor=0.1"], ddp),
        begun("resumed", "sft", small_run): ("sft", ADAM, fsdp),
    }
    on_ranks(2, jobs, small_run, subtests)


@pytest.mark.processes
def test_two_replicas_of_two_shards_match_one_rank(small_run, subtests):
    on_ranks(4, {"replicas": ("sft", SGD, ["parallel.replicas=2"])}, small_run, subtests)


@pytest.mark.slow
@pytest.mark.processes
def test_four_ranks_match_one_with_shared_rows_and_with_replicas(small_run, subtests):
    context, replicas, window = ["parallel.context=2"], ["parallel.replicas=2"], windowed()
    jobs = {
        "sft": ("sft", [*SGD, window], context),
        "dpo": ("dpo", ADAM, ["parallel=fsdp", *context]),
        "all": ("dpo", SGD, ["parallel.context=4"]),
        "replicas": ("sft", [*ADAM, "adapter=none"], replicas),
        "both": ("dpo", [*SGD, window, "quantization=nf4"], [*replicas, *context]),
        begun("resumed", "dpo", small_run): ("dpo", ADAM, replicas),
    }
    on_ranks(4, jobs, small_run, subtests)
    for name, (recipe, *_) in {name: jobs[name] for name in ("replicas", "dpo")}.items():
        shutil.copytree(name, again := f"{name}-again")
        resumed = train_here(recipe, f"resume={stopped(again)}", "parallel=single")
        assert_same_training(resumed, Result(Path(name)))


@pytest.mark.slow
@pytest.mark.processes
def test_each_of_two_ranks_keeps_half_of_a_long_row_as_the_plan_says():
    model = make_model(Path("model"), num_hidden_layers=8, max_position_embeddings=4096)
    rows = write_rows(Path("rows.jsonl"), [{"prompt": "go", "completion": words(0, 2000)}])
    run = [f"model.name={model}", f"dataset.path={rows}", "dataset.eval_fraction=0", *plugin("CountActivations")]
    train_here("sft", *run, "output_dir=one")
    python(*torchrun(2), "-m", "recipes.sft", *run, "parallel.context=2", "output_dir=two")
    (alone, _), *both = (json.loads(file.read_text()) for file in sorted(Path().glob("*/activations*.json")))
    assert len(both) == 2
    for real, planned in both:
        assert real <= 0.6 * alone
        assert planned == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("devices=4 parallel.context=3", "does not divide this run's 4 ranks. Use 1, 2 or 4."),
        ("parallel.context=2", "1 rank. Use 1, or add devices=2."),
        ("devices=6 parallel.replicas=4", "Use 1, 2, 3 or 6."),
        ("devices=6 parallel.context=3", "must divide the model's 4 heads. Use 1 or 2."),
        ("devices=2 parallel.context=2 parallel=zero3", "Use parallel=ddp or fsdp."),
        ("devices=2 parallel.replicas=2 parallel=ddp", "Use parallel=fsdp."),
        ("devices=2 parallel.context=2 speed=off", "which speed=off rules out"),
        ("devices=2 parallel.context=2 lfm2", "recurrent layers of a lfm2 model need whole rows. Use 1."),
        ("devices=2 parallel.context=2 llama4", "has attention of its own. Use 1."),
    ],
)
def test_what_cannot_be_grouped_is_refused_before_loading_with_the_values_that_work(settings, said, small_run):
    family = next((word for word in settings.split() if "=" not in word), "llama")
    (make_published(Path("base"), family) / "model.safetensors").unlink()
    run = [*small_run["sft"], "model.name=base", *(word for word in settings.split() if "=" in word)]
    with pytest.raises(UserError, match=re.escape(said)):
        train_here("sft", *run)
    assert said in " ".join(refusal("plan", *run).split())


LLAMA = ["model=llama3_1_8b", "quantization=nf4", "hardware=rtx4090"]
SMALLER = [*LLAMA[:2], "hardware=16gb"]


@pytest.mark.slow
def test_a_long_row_gets_tiles_and_then_ranks_and_the_plan_says_how_long_it_may_be():
    one = answer("plan", *LLAMA, "dataset.max_length=80000")
    assert (one["fits"], one["context"]) == (True, 1)
    assert (longest := one["longest_row"]) >= 80_000
    assert answer("plan", *LLAMA, "devices=2")["longest_row"] > 1.7 * longest
    most = answer("plan", *SMALLER)["longest_row"]
    assert [answer("plan", *SMALLER, f"dataset.max_length={most + more}")["fits"] for more in (0, 128)] == [True, False]
    assert answer("plan", *LLAMA, "devices=4")["context"] == 1
    two = answer("plan", *SMALLER, "devices=2", "dataset.max_length=120000")
    assert (two["fits"], two["context"]) == (True, 2)


def test_phis_rows_are_split_only_while_its_positions_allow():
    run = ["model=phi4_mini", "hardware=rtx4090", "devices=2", "parallel.context=2"]
    assert answer("plan", *run)["longest_row"] == 4096
    assert "beyond 4,096 tokens" in " ".join(refusal("plan", *run, "dataset.max_length=8192").split())


@pytest.mark.parametrize(("model", "replicas"), [("llama3_1_8b", 4), ("llama3_1_70b", 1)])
def test_auto_shards_inside_a_node_if_that_holds_the_shards(model, replicas):
    nodes = Launcher("srun", world_size=32, local_world_size=8)
    plan = forecast(f"model={model}", "adapter=none", "hardware=h100", "devices=8", launcher=nodes).plan
    assert (plan.parallel.value, plan.replicas) == ("fsdp", replicas)


@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_mlps_in_tiles_give_the_plain_gradients(adapter, small_run):
    run = as_plain("sft", *small_run["sft"], f"adapter={adapter}", "train.max_steps=2", fast=plugin("LongRows"))
    assert "tiled MLP" in run.result.summary["fast_path"]["on"]
