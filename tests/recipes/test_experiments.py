"""The five cases. Each is planned on its own hardware, and trained with only its size changed."""

import json
from pathlib import Path

import pandas
import pytest

from recipes import UserError
from recipes.config.compose import compose
from recipes.config.presets import CONF
from recipes.planning.machine import Gpu, Machine
from tests.support import forked
from tests.support.commands import answer, command, refusal
from tests.support.runs import Result, make_plan, plugin, train_here
from tests.support.tiny import EXAMPLES, PAIRS, make_model, words, write_rows

PLANS = {
    "llama2_qlora_dolly": ("hardware=rtx3090 devices=2", {"parallel": "ddp", "devices": 2, "quantization": "nf4"}),
    "full_finetune_2gpu": ("hardware=a100_80gb", {"parallel": "fsdp", "devices": 2, "quantization": "none"}),
    "stack_llama_sft": ("hardware=t4", {"devices": 1, "precision": "fp16", "quantization": "nf4"}),
    "stack_llama_dpo": ("hardware=t4 recipe=dpo", {"devices": 1, "precision": "fp16", "quantization": "nf4"}),
    "llama3_lora_4gpu": ("hardware=rtx4090", {"parallel": "ddp", "devices": 4, "quantization": "none"}),
    "gpt_neo_text": ("hardware=a100_40gb", {"parallel": "fsdp", "devices": 2, "precision": "fp16"}),
}


@pytest.mark.parametrize("name", sorted(file.stem for file in CONF.glob("experiment/*.yaml")))
def test_it_fits_the_hardware_of_its_case(name):
    hardware, expected = PLANS[name]
    report = answer("plan", f"+experiment={name}", *hardware.split())
    assert {key: report[key] for key in ("fits", *expected)} == {"fits": True, **expected}


@pytest.mark.parametrize(
    ("recipe", "name", "missing"),
    [
        ("sft", "full_finetune_2gpu", "your rows. Add dataset.path="),
        ("sft", "llama3_lora_4gpu", "Parquet file"),
        ("sft", "gpt_neo_text", "your plain text file. Add dataset.path="),
        ("dpo", "stack_llama_dpo", "your stack_llama_sft run. Add model.name="),
    ],
)
def test_it_says_what_its_user_must_bring(recipe, name, missing):
    with pytest.raises(UserError, match=missing):
        train_here(recipe, f"+experiment={name}")
    assert missing in refusal(
        "preview", f"recipe={recipe}", f"experiment={name}", "dataset.path=null", "model=qwen3_8b"
    )


def gpus(*used_shares, name="A100", capability=(8, 0)):
    return Machine(tuple(Gpu(f"GPU-{n}", name, capability, 100, used) for n, used in enumerate(used_shares)))


def placed(name, machine, *overrides, recipe="sft"):
    return make_plan(compose(recipe, [f"+experiment={name}", *overrides]), machine)


def scaled_down(name, model, data, *overrides, ranks):
    """The run, and what it printed."""
    size = [f"model.name={model}", f"dataset.path={data}", f"devices={ranks}", "precision=fp32"]
    codes, said = forked.run("sft", [f"+experiment={name}", *size, *overrides], ranks)
    assert codes == [0] * ranks, said
    (summary,) = Path().rglob("summary.json")
    return Result(summary.parent), said


@pytest.mark.processes
def test_qlora_puts_a_whole_4_bit_copy_on_each_ranks_own_device(tiny_model):
    assert placed("llama2_qlora_dolly", gpus(0, 0)).placement.gpus == ("GPU-0", "GPU-1")
    rows = [{"instruction": a["prompt"], "context": "", "response": a["completion"], "category": "a"} for a in EXAMPLES]
    data = write_rows(Path("dolly.jsonl"), rows)
    result, _ = scaled_down("llama2_qlora_dolly", tiny_model, data, "train.max_steps=2", *plugin("NoteLayers"), ranks=2)

    assert [rank["device_map"] for rank in result.summary["ranks"]] == [{"": "cpu"}] * 2
    for rank in "01":
        assert json.loads((result.folder / f"layers{rank}.json").read_text()) == {"4-bit": 2 * 7, "sharded": 0}


@pytest.mark.processes
def test_full_fine_tuning_is_sharded_and_keeps_the_best_epoch_under_home(tiny_model, tmp_path, monkeypatch):
    assert not answer("plan", "+experiment=full_finetune_2gpu", "hardware=a100_80gb", "devices=1")["fits"]
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    data = write_rows(Path("rows.jsonl"), EXAMPLES)
    result, said = scaled_down("full_finetune_2gpu", tiny_model, data, "train.num_train_epochs=3", ranks=2)

    assert result.folder == Path("home/tunewright/full_finetune_2gpu")
    assert (result.summary["parallel"], result.summary["world_size"]) == ("fsdp", 2)
    epochs = [step for step in result.metrics[1:] if "eval_top5_accuracy" in step]
    assert [step["epoch"] for step in epochs] == [1, 2, 3]
    assert result.summary["eval_after"]["loss"] == pytest.approx(min(step["eval_loss"] for step in epochs))
    assert said.count("epoch 1: held-out loss") == 1
    assert 1 <= len(list(result.folder.glob("checkpoints/checkpoint-*"))) <= 2  # the best, and the last
    # A broken link is named once this has passed, which test_no_hangs.py shows.
    assert compose("sft", ["+experiment=full_finetune_2gpu"]).parallel.join_timeout < 50


def test_stack_llama_takes_the_free_t4_in_fp16_and_dpo_follows_sft(tiny_model):
    for recipe in ("sft", "dpo"):
        plan = placed(f"stack_llama_{recipe}", gpus(90, 0, name="T4", capability=(7, 5)), recipe=recipe)
        assert (plan.placement.gpus, plan.precision.value) == (("GPU-1",), "fp16")

    rows = [{"question": row["prompt"], "response_j": row["chosen"], "response_k": row["rejected"]} for row in PAIRS]
    size = [f"dataset.path={write_rows(Path('pairs.jsonl'), rows)}", "train.max_steps=2"]
    first = train_here("sft", "+experiment=stack_llama_sft", f"model.name={tiny_model}", *size)
    second = train_here("dpo", "+experiment=stack_llama_dpo", f"model.name={first.folder}", *size)

    assert "finished already" in command("sft", first.folder / "config.yaml", f"output_dir={first.folder}")[0]
    assert first.summary["data"]["train_rows"] < 5  # packed
    assert second.summary["eval_before"]["loss"] == pytest.approx(0.6931, abs=1e-4)
    adapter = json.loads((second.folder / "model/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"], sorted(adapter["target_modules"])) == (16, 64, ["q_proj", "v_proj"])
    assert second.weights.keys() == first.weights.keys()
    assert all((second.weights[name] != weight).any() for name, weight in first.weights.items())


@pytest.mark.processes
def test_llama3_has_four_ranks_or_is_split_and_learns_only_the_replies():
    ranks, split = (placed("llama3_lora_4gpu", gpus(*[0] * 8), *more).placement for more in ([], ["parallel=split"]))
    assert ranks.gpus == split.gpus == ("GPU-4", "GPU-5", "GPU-6", "GPU-7")
    assert (ranks.world_size, split.world_size, split.stages) == (4, 1, 4)

    model = make_model(Path("base"), template=None)
    rows = [{"instruction": f"第{n}个问题", "input": "", "output": f"答案是{n}"} for n in range(20)]
    pandas.DataFrame(rows).to_parquet("rows.parquet")
    row = answer("preview", "+experiment=llama3_lora_4gpu", f"model.name={model}", "dataset.path=rows.parquet")["rows"][
        0
    ]
    assert "你是一个乐于助人的助手。" in row["text"]
    assert row["trained"].strip() == "答案是0</s>"

    result, _ = scaled_down("llama3_lora_4gpu", model, "rows.parquet", "train.max_steps=2", ranks=4)
    assert (result.summary["parallel"], result.summary["world_size"], result.summary["steps"]) == ("ddp", 4, 2)


@pytest.mark.processes
def test_gpt_neo_is_planned_sharded_unasked_and_shows_its_memory():
    assert compose("sft", ["+experiment=gpt_neo_text"]).parallel.name == "auto"
    assert answer("plan", "+experiment=gpt_neo_text", "hardware=a100_40gb")["parallel"] == "fsdp"
    assert not answer("plan", "+experiment=gpt_neo_text", "hardware=a100_40gb", "parallel=ddp")["fits"]
    model = make_model(Path("base"), "gpt_neo", None, attention_types=[[["global", "local"], 1]], num_layers=2)
    Path("book.txt").write_text("\n\n".join(f"{n} {words(n, 40)}" for n in range(120)))
    result, said = scaled_down("gpt_neo_text", model, "book.txt", "train.max_steps=2", ranks=2)

    assert result.metrics[1]["num_tokens"] > 7 * 512
    assert "loaded  adapted  first step" in said
    for rank in result.summary["ranks"]:
        assert f"rank {rank['rank']}, cpu" in said
        assert list(rank["memory_gib"]["cpu"]) == ["loaded", "adapted", "first_step", "peak"]


def test_the_llama2_preset_trains_a_local_model_under_ddp(tiny_model):
    result = train_here("sft", "model=llama2_7b", "parallel=ddp", f"model.name={tiny_model}", "train.max_steps=4")
    assert "name: nf4" in (result.folder / "config.yaml").read_text()
    assert result.summary["eval_after"]["loss"] < result.summary["eval_before"]["loss"]
