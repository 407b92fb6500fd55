import dataclasses
from pathlib import Path

import pytest
import yaml

from recipes import UserError
from recipes.compat.library_fields import library_fields
from recipes.config.compose import compose
from recipes.config.presets import CONF

pytestmark = pytest.mark.quick
PRESETS = [
    f"{file.parent.name}={file.stem}" for file in sorted(CONF.glob("*/*.yaml")) if file.parent.name != "experiment"
]


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_composes_for_both_recipes(preset):
    assert [compose(recipe, [preset]).recipe for recipe in ("sft", "dpo")] == ["sft", "dpo"]


@pytest.mark.parametrize(
    ("recipe", "adapter", "rate"),
    [("sft", "lora", 4e-4), ("sft", "none", 4e-5), ("dpo", "dora", 1e-4), ("dpo", "none", 1e-5)],
)
def test_the_samples_settings_reach_no_other_data(recipe, adapter, rate):
    config = compose(recipe, ["dataset.path=rows.jsonl", f"adapter={adapter}"])
    assert (config.learning_rate, config.train.batch_size, config.dataset.eval_fraction) == (rate, 16, "auto")
    assert {"train.batch_size", "train.num_train_epochs", "default_learning_rate.adapter"} <= config.automatic


def test_the_default_model_preset_holds_nothing_that_could_reach_another_model():
    preset = yaml.safe_load((CONF / "model" / "smollm2_135m.yaml").read_text())
    assert preset.pop("shape")["name"] == preset["name"]  # a shape is used only for the model that it names
    assert list(preset) == ["name"]


@pytest.mark.parametrize(
    "path", ["my rows.jsonl", "a=b.json", "数据.jsonl", "007", "data[1].csv", "it's, (really).csv", "a\\b"]
)
def test_a_path_is_taken_as_typed(path):
    assert compose("sft", [f"dataset.path={path}"]).dataset.path == path


def test_a_path_may_start_at_home():
    assert compose("sft", ["output_dir=~/runs/a"]).output_dir == str(Path.home() / "runs/a")


@pytest.mark.parametrize("prefix", ["", "+", "++"])
def test_a_field_of_trl_is_set_with_or_without_a_plus(prefix):
    assert compose("sft", [f"{prefix}train.adam_beta2=0.9"]).trainer_settings["adam_beta2"] == 0.9


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("trian.max_steps=1", "Did you mean train.max_steps?"),
        ("+train.adam_beta3=1", "unknown key train.adam_beta3"),
        ("dataset=doly", "Did you mean dolly?"),
        ("dataset=rows.jsonl", "use dataset.path=rows.jsonl"),
        ("model=Qwen/Qwen3-8B", "use model.name=Qwen/Qwen3-8B"),
        ("train.batch_size=many", "train.batch_size=many: expected auto or a number of rows"),
        ("train.weight_decay=yes", "expected a number"),
        ("train.learning_rate=1e-4,2e-4", "Add -m"),
        ("train.beta=0.1", "a key of recipes.dpo"),
        ("train.max_seq_length=512", "Use dataset.max_length"),
        ("+train.evaluation_strategy=epoch", "Use train.eval_strategy"),
        ("train.warmup_ratio=0.1", "Use train.warmup_steps"),
        ("train.per_device_train_batch_size=2", "Use train.batch_size"),
        ("+train.gradient_accumulation_steps=2", "Use train.batch_size"),
        ("+train.bf16=true", "Use precision="),
        ("+train.hub_token=abc", "HF_TOKEN"),
        ("rows.jsonl", "not of the form KEY=VALUE"),
    ],
)
def test_a_mistake_is_answered_with_its_fix(override, expected):
    with pytest.raises(UserError) as caught:
        compose("sft", [override])
    assert expected in str(caught.value)


def test_a_token_in_an_override_is_refused_without_being_shown():
    token = "hf_" + "a" * 34
    with pytest.raises(UserError) as caught:
        compose("sft", [f"+plugins.mine.key={token}"])
    assert token not in str(caught.value)


def test_the_fields_read_from_source_are_those_of_the_real_classes():
    from peft import LoraConfig
    from trl import DPOConfig, SFTConfig

    for real in (SFTConfig, DPOConfig, LoraConfig):
        assert set(library_fields(real.__name__)) == {field.name for field in dataclasses.fields(real)}


def test_a_users_config_class_keeps_its_types_after_trls_parser_has_read_it():
    from trl import SFTConfig, TrlParser

    @dataclasses.dataclass
    class OwnConfig(SFTConfig):
        gamma: float | None = None

    before = dict(library_fields.__wrapped__(OwnConfig))
    TrlParser([OwnConfig])
    assert library_fields(OwnConfig) == before
    assert "None" in before["gamma"]
