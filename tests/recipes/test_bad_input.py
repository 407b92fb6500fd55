"""Mistakes that only the model, the rows or TRL can reveal. Each names its fix and leaves no run folder."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers import BertConfig, T5Config

from recipes import UserError
from tests.support.runs import train_here
from tests.support.tiny import EXAMPLES, make_model, write_rows

pytestmark = pytest.mark.quick


def refusal(recipe, *overrides):
    with pytest.raises(UserError) as caught:
        train_here(recipe, *overrides)
    assert not Path("runs").exists()
    return str(caught.value)


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        ("sft", "model.name=nobody/nothing", "is not in the cache"),
        ("sft", "model.name=./nothing", "does not exist"),
        ("sft", "dataset.path=nobody/nothing", "the dataset nobody/nothing is no local path, it is not in"),
        ("sft", "model.chat_template=lama3", "Did you mean llama3?"),
        ("sft", "dataset.max_length=9999", "the model's 256 positions"),
        ("sft", "dataset.max_length=4", "the prompt fills max_length (11). dataset.max_length=24 would keep"),
        ("sft", "dataset.format=alpacca", "Did you mean alpaca?"),
        ("sft", "dataset.columns.prompt=promt", "Did you mean prompt?"),
        ("sft", "dataset.eval_fraction=0 train.eval_strategy=epoch", "needs held-out rows"),
        ("sft", "train.optim=adamw_8bti", "Did you mean adamw_8bit?"),
        ("sft", "train.load_best_model_at_end=true", "these settings were refused"),
        ("sft", "adapter.target_modules=[q_proj,v_prj]", "Did you mean v_proj?"),
        ("sft", "adapter.target_modules=[lm_head]", "modules_to_save"),
        ("sft", "adapter=none adapter.r=8", "no effect without an adapter"),
        ("sft", "quantization=int8 adapter=none", "Use adapter=lora"),
        ("dpo", "train.loss_type=[sigmod]", "Did you mean sigmoid?"),
        ("sft", "adapter.target_modules=q_proj", "takes a list"),
        ("sft", "adapter=null", "Did you mean none?"),
        ("sft", "plugins.adapter=null", "adapter=lora relies on it"),
        ("sft", "plugins.speed=false", "plugins.speed=false: expected"),
        ("sft", "train.report_to=comet_ml", "pip install comet_ml"),
        ("sft", "train.eval_steps=2", "Add train.eval_strategy=steps"),
        ("sft", "train.lr_scheduler_type=cosine_with_min_lr", "min_lr"),
        ("sft", "train.metric_for_best_model=lose", "is not a metric"),
        ("sft", "dataset.eval_fraction=0.3", "Leave one out"),
        ("sft", "model.name=nobody/nothing", "-m recipes.download recipe=sft"),
        ("dpo", "train.beta=-1", "above 0"),
        ("dpo", "train.f_divergence_type=forward", "Did you mean forward_kl?"),
        ("dpo", "adapter.bias=all", "DPO's reference shares"),
    ],
)
def test_a_wrong_setting_is_refused(recipe, overrides, expected, small_run):
    assert expected in refusal(recipe, *small_run[recipe], *overrides.split())


def test_examples_given_to_dpo_are_refused(small_run):
    assert "DPO needs a chosen and a rejected reply" in refusal("dpo", *small_run["sft"])


def test_a_broken_row_is_named_by_file_line_and_field(small_run):
    write_rows(
        Path("rows.jsonl"), [*EXAMPLES[:2], {"prompt": "a", "completion": [{"role": "narrator", "content": "b"}]}]
    )
    assert "rows.jsonl, line 3: completion[0]" in refusal("sft", *small_run["sft"], "dataset.path=rows.jsonl")


@pytest.mark.parametrize("config", [BertConfig(), T5Config()], ids=["bert", "t5"])
def test_a_model_that_is_not_causal_is_refused(config, small_run):
    config.save_pretrained("other")
    assert "not a causal language model" in refusal("sft", *small_run["sft"], "model.name=other")


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda weights: weights.unlink(), "has no weights in safetensors"),
        (lambda weights: weights.write_bytes(weights.read_bytes()[:999]), "are damaged"),
        (
            lambda weights: save_file({"model.norm.weight": load_file(weights)["model.norm.weight"].clone()}, weights),
            "no weights for lm_head",
        ),
        (lambda weights: [file.unlink() for file in weights.parent.glob("tokenizer*")], "tokenizer files"),
    ],
    ids=["no weights", "cut short", "some weights", "no tokenizer"],
)
def test_an_incomplete_model_is_refused(damage, expected, small_run, tiny_model):
    damage(shutil.copytree(tiny_model, Path("copy")) / "model.safetensors")
    assert expected in refusal("sft", *small_run["sft"], "model.name=copy")


def test_a_models_own_code_runs_only_when_trusted(small_run, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = make_model(tmp_path / "custom")
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    overrides = [*small_run["sft"], f"model.name={folder}"]

    assert "model.trust_remote_code=true" in refusal("sft", *overrides)
    assert not (tmp_path / "ran").exists()
    assert train_here("sft", *overrides, "model.trust_remote_code=true").summary["status"] == "finished"
    assert (tmp_path / "ran").exists()


def test_a_mistyped_run_is_not_taken_for_a_hub_id(small_run):
    folder = train_here("sft", *small_run["sft"]).folder
    with pytest.raises(UserError, match=f"Did you mean {folder}"):
        train_here("dpo", *small_run["dpo"], f"model.name={str(folder)[:-1]}")
