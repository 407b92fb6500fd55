"""Today's families, each in the class in which it is published."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from recipes.export.gguf.families import USE_THE_CONVERTER
from tests.support import forked
from tests.support.commands import answer, refusal
from tests.support.families import make_published, published_class
from tests.support.runs import (
    PLAIN_DPO,
    PLAIN_SGD,
    Result,
    assert_same_training,
    copy_as_unfinished,
    torchrun,
    train_here,
)

FAMILIES = {
    "qwen3_5": "Qwen3.5",
    "qwen3_5_moe": "Qwen3.5-MoE",
    "qwen3_vl": "Qwen3-VL",
    "gemma3": "Gemma 3",
    "gemma4": "Gemma 4",
    "mistral3": "Mistral 3",
    "llama4": "Llama 4",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "GLM-4-MoE",
    "lfm2": "LFM2",
    "granitemoehybrid": "Granite 4",
    "nemotron_h": "Nemotron-H",
}
DOCS = Path(__file__).parents[2] / "docs" / "presets.md"
ONE_STEP = [
    *PLAIN_SGD,
    "train.batch_size=11",
    "train.max_steps=1",
    "dataset.eval_fraction=0",
    "train.router_aux_loss_coef=0",
]


def loaded(folder):
    made_by = published_class(AutoConfig.from_pretrained(folder))
    model, loading = made_by.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]
    return model


def settings(small_run, recipe, model):
    return [f"model.name={model}", small_run[recipe][1], *ONE_STEP]


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("family", [*FAMILIES, "llava_next"])  # which has a weight beside its towers
def test_it_trains_as_plain_transformers_does_and_is_exported_whole(family, small_run):
    base = make_published(Path("base"), family)
    run = train_here("sft", *settings(small_run, "sft", base), "output_dir=run")
    rows = answer("preview", *settings(small_run, "sft", base), "show=11")["rows"]
    plain = loaded(base)
    with torch.no_grad():
        logits = torch.cat([plain(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1] for row in rows])
    labels = torch.tensor([label for row in rows for label in row["labels"][1:]])
    assert run.losses == [pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-4)]

    adapted = PeftModel.from_pretrained(plain, "run/model")
    assert sum("lora_" in name for name in adapted.state_dict()) == sum("lora_" in name for name in run.weights)
    assert [name for name in run.weights if re.search(r"vis|projector|\.router\.|\.gate\.", name)] == []
    answer("export", "run=run", "to=merged", "precision=fp32")
    merged, ids = loaded("merged"), torch.tensor([rows[0]["input_ids"]])
    assert type(merged) is type(plain)
    assert load_file("merged/model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    torch.testing.assert_close(merged(input_ids=ids).logits, adapted(input_ids=ids).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.processes
def test_two_fsdp_ranks_match_one_by_sft_and_by_dpo_and_the_manuals_table_is_true(small_run, subtests):
    runs = {}
    for family in FAMILIES:
        runs[f"{family}-sft"] = ["sft", *settings(small_run, "sft", make_published(Path(family), family))]
        runs[f"{family}-dpo"] = ["dpo", *settings(small_run, "dpo", f"one/{family}-sft"), PLAIN_DPO]
    one = {name: train_here(*run, f"output_dir=one/{name}") for name, run in runs.items()}
    jobs = [[*run, "parallel=fsdp", f"output_dir=two/{name}"] for name, run in runs.items()]
    forked.python(*torchrun(2), "-m", "tests.support.many_runs", json.dumps(jobs))
    for name in runs:
        with subtests.test(name):
            assert_same_training(Result(Path("two", name)), one[name])
    scored = answer(
        "evaluate", "run=two/glm4_moe-dpo", small_run["dpo"][2].replace("eval_path", "path"), "max_new_tokens=1"
    )
    assert scored["metrics"]["loss"]["base"]["value"] == pytest.approx(math.log(2), abs=1e-4)
    assert scored["metrics"]["reward_margin"]["tuned"]["value"] != 0

    table = "\n".join(table_row(family, small_run) for family in FAMILIES)
    assert table in DOCS.read_text(), f"docs/presets.md should have:\n{table}"


def table_row(family, small_run):
    in_nf4 = train_here("sft", *settings(small_run, "sft", family), "quantization=nf4", f"output_dir=nf4/{family}")
    answer("export", f"run={in_nf4.folder}", "precision=fp32")
    cells = [
        FAMILIES[family],
        ", ".join(Result(Path("one", f"{family}-dpo")).summary["fast_path"]["on"]),
        "with its experts" if in_nf4.summary["quantized_experts"] else "yes",
        Result(Path("two", f"{family}-sft")).summary["parallel"],
        f"`{type(loaded(in_nf4.folder / 'merged')).__name__}`",
    ]
    if family in ("gemma3", "mistral3"):  # which test_gguf.py tries in llama.cpp, in the shapes that are published
        cells.append("its language model")
    else:
        assert USE_THE_CONVERTER in " ".join(refusal("export", f"run={in_nf4.folder}", "format=gguf").split())
        cells.append("by llama.cpp's converter")
    return f"| {' | '.join(cells)} |"


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "adapter"),
    [("qwen3_5", "lora"), *((name, "none") for name in ("qwen3_5", "gemma3", "mistral3", "llama4"))],
)
def test_towers_and_tensors_that_transformers_does_not_load_come_through_unchanged(family, adapter, small_run):
    base = make_published(Path("base"), family)
    before = load_file(base / "model.safetensors") | {"mtp.fc.weight": torch.randn(4, 4)}
    save_file(before, base / "model.safetensors", metadata={"format": "pt"})
    train_here("sft", *settings(small_run, "sft", base), f"adapter={adapter}", "output_dir=run")
    answer("export", "run=run", "to=merged", "precision=fp32")
    after = load_file("merged/model.safetensors")
    assert after.keys() == before.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed
    assert [name for name in changed if "vis" in name or "mtp" in name] == []


def test_an_adapter_that_reaches_into_a_tower_as_the_first_releases_did_is_exported(small_run, monkeypatch):
    monkeypatch.setattr(
        "recipes.training.fit.as_it_began", lambda run, _: replace(run, model=replace(run.model, keeps_towers=True))
    )
    run = train_here("sft", *settings(small_run, "sft", make_published(Path("base"), "gemma3")), "output_dir=run")
    assert any("vision_tower" in name for name in run.weights)
    assert answer("export", "run=run", "precision=fp32")["logit_error"] < 1e-5


def test_an_adapter_whose_names_peft_would_spoil_resumes_and_is_exported(small_run):
    run = [
        *settings(small_run, "sft", make_published(Path("base"), "laguna")),
        "train.max_steps=2",
        "train.save_steps=1",
        "keep_optimizer=true",
    ]
    whole = train_here("sft", *run, "output_dir=whole")
    copy_as_unfinished("whole", "again", without="checkpoint-2")
    assert_same_training(train_here("sft", *run, "output_dir=again"), whole, 1e-7)
    answer("export", "run=whole", "precision=fp32")
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("base", "whole/merged"))
    shared = [name for name in before if "shared_expert" in name and "proj" in name]
    assert shared
    assert not any(torch.equal(before[name], after[name]) for name in shared)
    with pytest.warns(UserWarning, match="missing adapter keys"):  # once it does not, the workaround can go
        PeftModel.from_pretrained(loaded("base"), "whole/model")
