"""`model.name=` names an adapter that plain PEFT made."""

import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from recipes import UserError
from tests.support.commands import answer
from tests.support.families import make_published
from tests.support.runs import PLAIN_SGD, train_here
from tests.support.tiny import make_tokenizer


def by_peft(base, **options):
    """Saves it, and its merged twin."""
    lora = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora)
    model.save_pretrained("theirs")
    model.merge_and_unload().save_pretrained("twin")
    make_tokenizer().save_pretrained("twin")


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"use_rslora": True}], ids=str)
@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_it_is_continued_from_where_it_was(recipe, options, small_run, tiny_model):
    by_peft(tiny_model, **options)
    rows = [*small_run[recipe][1:], *PLAIN_SGD]
    run, twin = (
        train_here(recipe, "model.name=theirs", *rows, "output_dir=run"),
        train_here(recipe, "model.name=twin", *rows),
    )
    figure = "eval_loss" if recipe == "sft" else "eval_logps/chosen"
    assert run.metrics[0][figure] == pytest.approx(twin.metrics[0][figure], abs=1e-4)
    assert run.metrics[0]["eval_loss"] == pytest.approx(twin.metrics[0]["eval_loss"], abs=1e-4)

    scored = answer("evaluate", "run=run", "max_new_tokens=1")["metrics"]["loss"]
    assert scored["base"]["value"] == pytest.approx(run.summary["eval_before"]["loss"], abs=1e-4)
    assert scored["tuned"]["value"] == pytest.approx(run.summary["eval_after"]["loss"], abs=1e-4)
    assert scored["tuned"]["value"] != pytest.approx(scored["base"]["value"], abs=1e-3)
    answer("export", "run=run", "to=merged", "precision=fp32")
    ours, merged = AutoPeftModelForCausalLM.from_pretrained("run/model"), AutoModelForCausalLM.from_pretrained("merged")
    ids = torch.arange(4, 20)[None]
    torch.testing.assert_close(merged(ids).logits, ours(ids).logits, atol=1e-4, rtol=0)


def test_one_that_was_made_on_a_wrappers_text_alone_stays_so(small_run):
    by_peft(make_published(Path("base"), "qwen3_5"))
    run, twin = (train_here("sft", f"model.name={name}", *small_run["sft"][1:]) for name in ("theirs", "twin"))
    assert run.metrics[0]["eval_loss"] == pytest.approx(twin.metrics[0]["eval_loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("change", "overrides", "said"),
    [
        ({"base_model_name_or_path": "/gone/model"}, [], "belongs to /gone/model.*Set base_model_name_or_path"),
        ({"peft_type": "IA3"}, [], "adapter of type IA3"),
        ({"r": "four"}, [], "cannot be read"),
        ({}, ["adapter.r=8"], "adapter.r=8 differs"),
    ],
)
def test_what_cannot_be_continued_is_explained(change, overrides, said, small_run, tiny_model):
    by_peft(tiny_model)
    file = Path("theirs/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UserError, match=said):
        train_here("sft", "model.name=theirs", *small_run["sft"][1:], *overrides)
