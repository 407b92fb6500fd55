"""`model.name=` and `run=` name an adapter that plain PEFT made."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipes import UserError
from tests.support.commands import answer, command, refusal
from tests.support.families import make_published
from tests.support.hub import serving
from tests.support.runs import PLAIN_DPO, PLAIN_SGD, python, train_here
from tests.support.tiny import make_model, make_tokenizer


def save_peft_adapter(base, added=(), **options):
    """Save an adapter made by plain PEFT in the folder `theirs`, and the model with it merged in as `twin`."""
    lora = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    model = AutoModelForCausalLM.from_pretrained(base)
    tokenizer = make_tokenizer()
    if added:
        tokenizer.add_tokens(added)
        tokenizer.save_pretrained("theirs")
        model.resize_token_embeddings(len(tokenizer))
    model = get_peft_model(model, lora)
    model.save_pretrained("theirs")
    model.merge_and_unload().save_pretrained("twin")
    tokenizer.save_pretrained("twin")


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"use_rslora": True}], ids=str)
@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_an_adapter_is_continued_from_where_it_was(recipe, options, small_run, tiny_model):
    save_peft_adapter(tiny_model, **options)
    rows = [*small_run[recipe][1:], *PLAIN_SGD]
    run = train_here(recipe, "model.name=theirs", *rows, "output_dir=run")
    twin = train_here(recipe, "model.name=twin", *rows)
    figure = "eval_loss" if recipe == "sft" else "eval_logps/chosen"
    assert run.metrics[0][figure] == pytest.approx(twin.metrics[0][figure], abs=1e-4)
    assert run.metrics[0]["eval_loss"] == pytest.approx(twin.metrics[0]["eval_loss"], abs=1e-4)

    scored = answer("evaluate", "run=run", "max_new_tokens=1")["metrics"]["loss"]
    assert scored["base"]["value"] == pytest.approx(run.summary["eval_before"]["loss"], abs=1e-4)
    assert scored["tuned"]["value"] == pytest.approx(run.summary["eval_after"]["loss"], abs=1e-4)
    assert scored["tuned"]["value"] != pytest.approx(scored["base"]["value"], abs=1e-3)
    answer("export", "run=run", "to=merged", "precision=fp32")
    ours = AutoPeftModelForCausalLM.from_pretrained("run/model")
    merged = AutoModelForCausalLM.from_pretrained("merged")
    ids = torch.arange(4, 20)[None]
    torch.testing.assert_close(merged(ids).logits, ours(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_an_adapter_made_on_a_wrappers_text_alone_stays_so(small_run):
    save_peft_adapter(make_published(Path("base"), "qwen3_5"))
    settings = [*small_run["sft"][1:], "model.train_end_token=false"]
    run = train_here("sft", "model.name=theirs", *settings)
    twin = train_here("sft", "model.name=twin", *settings)
    assert run.metrics[0]["eval_loss"] == pytest.approx(twin.metrics[0]["eval_loss"], abs=1e-4)
    assert "takes no images" in " ".join("".join(command("export", "run=theirs")).split())


def test_what_an_adapter_has_on_a_tower_is_not_dropped_in_silence(small_run, capfd):
    save_peft_adapter(make_published(Path("base"), "gemma3"))
    train_here("sft", "model.name=theirs", *small_run["sft"][1:], "model.train_end_token=false")
    assert "what theirs has for vision_tower" in " ".join("".join(capfd.readouterr()).split())


@pytest.mark.parametrize(
    ("change", "overrides", "said"),
    [
        ({"base_model_name_or_path": "/gone/model"}, [], "belongs to /gone/model.*Set base_model_name_or_path"),
        ({"peft_type": "IA3"}, [], "adapter of type IA3"),
        ({"task_type": "SEQ_CLS"}, [], "an adapter for SEQ_CLS"),
        ({"r": 8}, [], "does not fit the model: model.layers.0.self_attn.q_proj.* has another shape"),
        ({"target_modules": ["q_proj", "v_proj"]}, [], "has no values for model.layers.0.self_attn.v_proj"),
        ({"r": "four"}, [], "cannot be read"),
        ({}, ["adapter.r=8"], "adapter.r=8 differs"),
    ],
)
def test_what_cannot_be_continued_is_explained(change, overrides, said, small_run, tiny_model):
    save_peft_adapter(tiny_model)
    file = Path("theirs/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UserError, match=said):
        train_here("sft", "model.name=theirs", *small_run["sft"][1:], *overrides)
    if not overrides:
        assert re.search(said, " ".join(refusal("export", "run=theirs").split()))
        assert re.search(said, " ".join(refusal("chat", "run=theirs", "prompt=hi").split()))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("added", "whole"), [(0, None), (2, None), (99, ["embed_tokens", "lm_head"])])
def test_chat_evaluate_and_export_open_an_adapter(added, whole, small_run, tiny_model):
    save_peft_adapter(tiny_model, added=["<tool>", *map("<{}>".format, range(99))][:added], modules_to_save=whole)
    twin = AutoModelForCausalLM.from_pretrained("twin")
    tokenizer = AutoTokenizer.from_pretrained("twin")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "red <tool>"}], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    expected = tokenizer.decode(twin.generate(prompt, max_new_tokens=5, do_sample=False)[0, prompt.shape[1] :])
    assert answer("chat", "run=theirs", "prompt=red <tool>", "max_new_tokens=5")["reply"].strip() == expected.strip()

    before = sorted(Path("theirs").iterdir())
    rows = small_run["sft"][2].replace("eval_path", "path")
    scored = answer("evaluate", "run=theirs", rows, "generate=0")["metrics"]["loss"]["tuned"]["value"]
    trainable = ["twin", "theirs"]
    if added and not whole:  # the embeddings were resized, but the adapter does not train them
        trainable.remove("theirs")
        with pytest.raises(UserError, match=r"resized embeddings.*run=theirs"):
            train_here("sft", "model.name=theirs", *small_run["sft"][1:])
    for name in trainable:
        run = train_here("sft", f"model.name={name}", *small_run["sft"][1:], "train.max_steps=1")
        assert scored == pytest.approx(run.summary["eval_before"]["loss"], abs=1e-4)
        answer("export", f"run={run.folder}")
    assert sorted(Path("theirs").iterdir()) == before
    pairs = small_run["dpo"][2].replace("eval_path", "path")
    assert "reward_margin" in answer("evaluate", "run=theirs", "recipe=dpo", pairs, "generate=0")["metrics"]
    assert "dataset.path=FILE" in refusal("evaluate", "run=theirs")

    answer("export", "run=theirs")
    merged = AutoModelForCausalLM.from_pretrained("theirs/merged")
    torch.testing.assert_close(merged(prompt).logits, twin(prompt).logits, atol=1e-4, rtol=0)
    assert "with an adapter merged in" in Path("theirs/merged/README.md").read_text()


def test_an_adapter_on_a_base_without_a_chat_template_goes_on_from_text_and_is_exported():
    save_peft_adapter(make_model(Path("base").resolve(), template=None))
    assert answer("chat", "run=theirs", "prompt=red", "max_new_tokens=1")["prompt"] == "red"
    assert "mode=text" in refusal("chat", "run=theirs", "prompt=red", "mode=chat")
    answer("export", "run=theirs")
    torch.testing.assert_close(*(load_file(f"{folder}/model.safetensors") for folder in ("theirs/merged", "twin")))


@pytest.mark.slow
@pytest.mark.processes
def test_a_hub_id_is_continued_and_opened_and_then_needs_no_network(small_run, tiny_model):
    save_peft_adapter(tiny_model)
    file = Path("theirs/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "owner/base"}))
    with serving({"owner/base": tiny_model, "owner/lora": Path("theirs").resolve()}) as hub:
        online = hub.environment
        python(
            "-m", "recipes.dpo", "model.name=owner/lora", *small_run["dpo"][1:], PLAIN_DPO, "output_dir=run", env=online
        )
    offline = online | {"HF_HUB_OFFLINE": "1"}
    scored = python("-m", "recipes.evaluate", "run=run", "generate=0", "json=true", env=offline).stdout
    assert json.loads(scored)["metrics"]["loss"]["base"]["value"] == pytest.approx(math.log(2), abs=1e-4)
    python("-m", "recipes.export", "run=owner/lora", env=offline)
    weights = (load_file(f"{folder}/model.safetensors") for folder in ("lora/merged", "twin"))
    torch.testing.assert_close(*weights)
