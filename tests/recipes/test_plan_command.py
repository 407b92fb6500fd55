import json
from pathlib import Path

import pytest

from recipes import UserError
from recipes.plan import plan
from tests.support.forked import python
from tests.support.runs import train_here
from tests.support.tiny import EXAMPLES, words, write_rows


def planned(overrides, recipe="sft", as_json=True):
    return plan({"recipe": recipe, "json": str(as_json).lower()}, overrides.split())


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("model=llama2_7b hardware=t4", {"fits": True, "precision": "fp16", "quantization": "nf4"}),
        ("model=gemma3_1b hardware=t4", {"fits": True, "precision": "fp32"}),
        ("model=llama3_1_8b hardware=rtx4090 devices=4", {"fits": True, "parallel": "ddp", "quantization": "none"}),
        ("model=gpt_neo_2_7b adapter=none hardware=a100_40gb devices=2 parallel=ddp", {"fits": False}),
        ("model=gpt_neo_2_7b adapter=none hardware=a100_40gb devices=2", {"fits": True, "parallel": "fsdp"}),
        ("model=llama2_7b adapter=none hardware=a100_80gb", {"fits": False, "parallel": "single"}),
        ("model=llama2_7b adapter=none hardware=a100_80gb parallel=fsdp parallel.offload=true", {"fits": True}),
        ("model=llama2_7b adapter=none hardware=a100_80gb devices=2", {"fits": True, "parallel": "fsdp"}),
        ("model=llama3_1_70b hardware=rtx4090 devices=4", {"fits": True, "parallel": "fsdp"}),
    ],
)
def test_the_verdicts(overrides, expected):
    report = planned(overrides)
    assert {key: report[key] for key in expected} == expected
    parts = dict(report["memory_gib"])
    assert parts.pop("total") == pytest.approx(sum(parts.values()))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("sft", "model=llama2_7b adapter=none hardware=a100_80gb"),
        ("dpo", "model=llama3_1_8b hardware=t4"),
        ("sft", "model=llama2_7b hardware=8gb speed=off train.micro_batch_size=16"),
    ],
)
def test_every_suggestion_fits_when_it_is_pasted(recipe, overrides):
    suggestions = planned(overrides, recipe)["suggestions"]
    assert suggestions
    assert [planned(f"{overrides} {one}", recipe)["fits"] for one in suggestions] == [True] * len(suggestions)


@pytest.mark.parametrize("setting", ["adapter=dora", "adapter.dropout=0.1"])
def test_what_experts_do_not_take_is_refused_before_any_weights(setting):
    with pytest.raises(UserError, match="adapt the attention alone"):
        planned(f"model=qwen3_30b_a3b hardware=h100 {setting}")


def test_more_memory_means_larger_passes_and_fewer_recomputed_layers():
    small, large = (planned(f"model=llama2_7b hardware={name}") for name in ("8gb", "h100"))
    assert (small["micro_batch_size"], large["micro_batch_size"]) == (1, 4)
    assert small["recomputed_layers"] > large["recomputed_layers"] == 0


def test_it_plans_for_the_rows_that_the_run_will_meet(tiny_model):
    write_rows(Path("a.jsonl"), [*EXAMPLES, {"prompt": "a", "completion": words(0, 100)}])
    run = f"model.name={tiny_model} dataset.path=a.jsonl dataset.eval_fraction=0 train.batch_size=1"
    assert planned(run)["tokens_per_pass"] > 100
    assert planned(f"{run} train.max_steps=16 train.train_sampling_strategy=sequential")["tokens_per_pass"] < 50
    assert "the data cannot be reached" in planned(f"model.name={tiny_model} dataset=dolly")["planned_for"]


def test_a_shape_that_cannot_be_read_gets_no_figure(capsys):
    report = planned("model=llama2_7b model.name=nobody/nothing", as_json=False)
    assert (report["fits"], report["memory_gib"]) == (None, None)
    assert "Cannot estimate" in capsys.readouterr().out


def test_an_unknown_gpu_lists_the_known_ones():
    with pytest.raises(UserError, match=r"Did you mean a100_.0gb.*t4, .*h100"):
        planned("hardware=a100_60gb")


def test_a_run_that_cannot_fit_is_refused_before_it_has_a_folder(small_run, monkeypatch):
    monkeypatch.setattr("recipes.planning.fitting.free_host_bytes", lambda: 2**20)
    with pytest.raises(UserError, match=r"(?s)does not fit.*force=true"):
        train_here("sft", *small_run["sft"])
    assert not Path("runs").exists()
    forced = train_here("sft", *small_run["sft"], "force=true")
    assert forced.summary["predicted_peak_memory_gib"] > 0
    assert train_here("sft", *small_run["sft"]).summary == forced.summary


def test_a_disk_that_cannot_hold_the_checkpoints_is_named(small_run, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 1000}))
    with pytest.raises(UserError, match="checkpoints and model need"):
        train_here("sft", *small_run["sft"])


def test_a_model_that_cannot_be_counted_still_trains(small_run, monkeypatch, capsys):
    monkeypatch.setattr("recipes.planning.memory.measure_layer_activations", lambda *_: 1 / 0)
    assert train_here("sft", *small_run["sft"]).summary["predicted_peak_memory_gib"] is None
    assert "cannot estimate" in capsys.readouterr().out


@pytest.mark.processes
def test_the_command_exits_with_0_when_the_run_does_not_fit():
    report = json.loads(python("-m", "recipes.plan", "model=llama3_1_70b", "hardware=t4", "json=true").stdout)
    assert (report["fits"], report["devices"]) == (False, 1)
