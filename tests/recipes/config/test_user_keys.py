"""A user's own groups, variables and primary config work, and a misspelt key of ours is still refused."""

import random
import string
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from recipes import UserError
from recipes.config.compose import compose
from recipes.config.keys import GROUPS, known_keys, top_level_names
from recipes.config.nested_settings import overrides_from_config
from recipes.config.recipes import find_recipe
from tests.support.hydra_project import PROJECT, write_config, write_global_config

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("hydra_project")]


def refusal(*arguments, recipe="sft"):
    with pytest.raises(UserError) as caught:
        compose(recipe, arguments)
    return str(caught.value)


def misspellings(count):
    """Keys of ours with one slip each, in any of their parts."""
    draw = random.Random(32)
    known = known_keys(find_recipe("sft"))
    sections = sorted(key for key in known if "." in key)
    plain = sorted(key for key in known if "." not in key and len(key) > 5)
    found = []
    while len(found) < count:
        key = draw.choice(draw.choice([sections, plain]))
        at = draw.randrange(len(key) - 1)
        letter = draw.choice(string.ascii_lowercase)
        slips = [key[at + 1], key[at] + letter + key[at + 1], key[at + 1] + key[at]]
        slipped = key[:at] + draw.choice(slips) + key[at + 2 :]
        if slipped not in {*known, *top_level_names(), *GROUPS} and "." not in key[at : at + 2]:
            found.append(slipped)
    return found


@pytest.mark.parametrize("key", misspellings(20))
def test_a_misspelt_key_is_refused_wherever_it_is_written(key):
    nested = OmegaConf.from_dotlist([f"{key}=1"])
    write_global_config("experiment/slip", OmegaConf.to_yaml(nested))
    write_global_config("hparams_search/slip", f"hydra: {{mode: MULTIRUN, sweeper: {{params: {{{key}: '1,2'}}}}}}")

    for arguments in ([f"{key}=1"], [f"+{key}=1"], [f"++{key}=1"], ["experiment=slip"], ["hparams_search=slip"]):
        message = refusal(*PROJECT, *arguments)
        assert key.partition(".")[0] in message
        assert "key" in message
    with pytest.raises(UserError, match=key.partition(".")[0]):
        compose("sft", overrides_from_config(find_recipe("sft"), nested))


def test_a_primary_config_serves_every_recipe():
    for recipe in ("sft", "dpo"):
        config = compose(recipe, [*PROJECT, "experiment=tickets", "seed=7"])
        assert (config.dataset.path, config.train.seed, config.tags) == ("./data/tickets.jsonl", 7, ["tickets"])
        assert config.experiment == "tickets"
    assert config.trainer_settings["loss_type"] == ["sigmoid", "sft"]


@pytest.mark.parametrize("primary", [[], PROJECT])
@pytest.mark.parametrize("prefix", ["", "+", "++"])
def test_a_group_is_chosen_with_or_without_a_plus(primary, prefix):
    write_config("logger/quiet", "level: warning")
    config = compose("sft", [*primary, f"{prefix}logger=quiet", f"{prefix}train=quick", f"{prefix}adapter=dora"])
    assert (config.train.max_steps, config.adapter.name) == (4, "dora")


def test_a_group_that_an_experiment_lists_can_be_changed():
    write_config("train/long", "max_steps: 99")
    write_global_config("experiment/mine", "defaults: [/train: quick]")
    write_global_config("debug/mine", "defaults: [/train: quick]")
    for other in ("experiment=mine", "debug=mine"):
        assert compose("sft", ["train=long", other]).train.max_steps == 99
        assert compose("sft", [other, "+train=long"]).train.max_steps == 99


def test_a_choice_replaces_what_the_primary_config_lists():
    write_global_config("extra/a", "train: {max_steps: 1}")
    write_global_config("extra/b", "train: {seed: 2}")
    write_config("listed", "defaults: [tunewright, extra: [a], _self_]")
    assert compose("sft", ["-cn", "listed", "extra=[b]"]).train.max_steps == -1
    assert compose("sft", ["-cn", "listed", "+extra=b"]).train.max_steps == 1

    write_config("placed", "defaults: [tunewright, extra@_global_: a, _self_]")
    assert "extra@_global_" in refusal("-cn", "placed", "extra=b")
    assert "Multiple values" in refusal("+experiment=tickets", "+experiment=gpt_neo_text")


def test_a_preset_that_a_file_would_undo_is_refused():
    write_config("mine", "defaults: [tunewright, _self_]\nmodel: {name: my/model}")
    write_global_config("experiment/large", "defaults: [override /model: qwen3_8b]")
    write_global_config("experiment/copy", "defaults: [override /model: qwen3_8b]\nmodel: {name: my/copy}")

    for choice in ("model=qwen3_8b", "experiment=large"):
        assert "mine.yaml sets model.name=my/model, which would undo model=qwen3_8b" in refusal("-cn", "mine", choice)
    assert "would undo dataset=dolly" in refusal(*PROJECT, "experiment=tickets", "dataset=dolly")
    assert compose("sft", ["-cn", "mine"]).model.name == "my/model"
    assert compose("sft", ["-cn", "mine", "experiment=copy"]).model.name == "my/copy"
    assert compose("sft", ["-cn", "mine", "model=qwen3_8b", "model.name=other"]).model.name == "other"


def test_a_file_of_the_users_that_is_named_tunewright_changes_nothing():
    write_config("tunewright", "train: {max_steps: 3}")
    assert compose("sft", PROJECT).train.max_steps == compose("sft").train.max_steps == -1
    assert "Rename yours" in refusal("-cn", "tunewright")


@pytest.mark.parametrize("flags", [["-cd", "other"], ["--config-path=other"], ["hydra.searchpath=[file://other]"]])
def test_another_folder_of_configs(flags):
    write_config("train/long", "max_steps: 99", folder="other")
    assert compose("sft", [*flags, "train=long"]).train.max_steps == 99

    write_config("adapter/lora", "name: lora\nr: 1", folder="other")
    assert "lora.yaml has the name of a preset" in refusal(*flags)


def test_a_primary_config_keeps_its_own_search_path():
    write_config("train/long", "max_steps: 99", folder="other")
    write_config("mine", "defaults: [sft, _self_]\nhydra: {searchpath: ['file://other']}")
    assert compose("sft", ["-cn", "mine", "train=long"]).train.max_steps == 99


def test_a_variable_needs_no_file_if_something_refers_to_it():
    config = compose(
        "sft", ["lr=0.5", "train.learning_rate=${lr}", "+where.data=d", "dataset.path=${where.data}/a.csv"]
    )
    assert (config.learning_rate, config.dataset.path) == (0.5, "d/a.csv")
    assert compose("sft", [*PROJECT, "dataset.path=${unknown}/a.csv"]).dataset.path == "${unknown}/a.csv"


def test_a_variable_may_live_in_one_of_our_sections():
    write_global_config("experiment/mine", "train: {rows: 6, batch_size: '${.rows}'}")
    config = compose("sft", ["experiment=mine", "train.rows=5"])
    assert config.train.batch_size == 5
    assert "rows" not in config.trainer_settings


def test_a_reference_to_a_whole_section_excuses_no_key_in_it():
    write_global_config("logger/all", "logger: {settings: '${train}'}")
    assert "Did you mean train.max_steps?" in refusal("logger=all", "train.max_stepz=1")


def test_keys_that_nothing_uses_are_neither_refused_nor_resolved():
    write_global_config(
        "experiment/mine",
        """
        task: tagging
        mode: train
        nodes: 2
        project: support
        debug: true
        seed: null
        ckpt_path: ???
        trainer: {accelerator: cpu}
        extras: {root: '${oc.env:NOT_SET_ANYWHERE}'}
        """,
    )
    assert compose("sft", ["experiment=mine", "+extras.more=1"]).train.seed == 42


def test_a_variable_stays_the_users_when_its_one_use_is_overridden():
    write_global_config("experiment/mine", "train: {seed: 5}")
    assert compose("sft", [*PROJECT, "experiment=mine"]).train.seed == 5


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("learning_rate: 0.1", "Did you mean train.learning_rate?"),
        ("learning_rat: 0.1", "Did you mean train.learning_rate?"),
        ("ouput_dir: ${oc.env:HOME}/run", "Did you mean output_dir?"),
        ("Train: {max_steps: 3}", "Did you mean train?"),
        ("lora: {r: 4}", "Did you mean adapter?"),
        ("lr: 0.1", "Use train.learning_rate"),
        ("training: {max_steps: 3}", "Did you mean train?"),
        ("train.max_steps: 3", "Write `train:`"),
        ("hydar: {mode: MULTIRUN}", "Did you mean hydra?"),
    ],
)
def test_a_setting_of_ours_in_the_wrong_place_is_refused(text, fix):
    write_global_config("experiment/mine", text)
    assert fix in refusal("experiment=mine")


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ([*PROJECT, "paths.dta=x"], "Did you mean paths.data?"),
        ([*PROJECT, "sed=3"], "Did you mean seed?"),
        ([*PROJECT, "trian.max_steps=3"], "Did you mean train.max_steps?"),
        (["+loger=tensorboard"], "Did you mean logger?"),
        (["+train=quik"], "train=quik is not a preset. Did you mean quick?"),
        (["+colour=red"], "be used somewhere as ${colour}"),
        (["hydra.run.dri=x"], "Did you mean hydra.run.dir?"),
        (["+hydra.jbo.name=x"], "Did you mean hydra.job.name?"),
        (["-cn", "missing"], "there is no missing.yaml"),
        (["-cd", "conf/project.yaml"], "--config-dir conf --config-name project"),
        (["-cn", "dpo"], "takes the defaults of dpo"),
        (["-m", "train.seed=1,2"], "one run's settings"),
    ],
)
def test_a_mistake_is_answered_with_its_fix(arguments, fix):
    assert fix in refusal(*arguments)


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("train: {seed: 1}", "lacks the defaults of sft"),
        ("defaults: [_self_, tunewright]\ntrain: {seed: 1}", "would overwrite that"),
        ("defaults: [tunewright, model: qwen3_8b, _self_]", "override model"),
    ],
)
def test_a_primary_config_that_would_lose_a_setting_is_refused(text, fix):
    write_config("mine", text)
    assert fix in refusal("-cn", "mine")


@pytest.mark.parametrize("group", ["experiment", "debug"])
def test_a_file_of_our_keys_without_its_header_is_refused(group):
    write_config(f"{group}/mine", "train: {seed: 1}")
    assert "# @package _global_" in refusal(f"{group}=mine")


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [("cp1252", "mine.yaml as UTF-8"), ("utf-16", "mine.yaml as UTF-8"), ("utf-8-sig", "order mark")],
)
def test_a_file_in_an_encoding_that_hydra_misreads_is_refused_with_the_cause(encoding, cause):
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\nnotes: café", encoding=encoding)
    assert cause in refusal("experiment=mine")


def test_the_samples_settings_reach_no_data_that_a_users_group_names():
    write_global_config("data/tickets", "dataset: {path: data/tickets.jsonl}")
    assert "train.batch_size" in compose("sft", ["data=tickets"]).automatic
    assert compose("sft", PROJECT).train.batch_size == 4  # which names no data


def test_a_key_counts_as_given_through_a_variable_or_a_group():
    given = compose("sft", [*PROJECT, "experiment=tickets", "seed=2", "paths.root=x", "train=quick"]).given
    assert {"train.seed", "dataset.path", "train.max_steps"} <= given
    assert given.isdisjoint({"train", "train.learning_rate"})

    write_global_config("debug/default", "train: {learning_rate: 0.5}")
    write_global_config("debug/limit", "defaults: [default]")
    assert "train.learning_rate" in compose("sft", ["debug=[limit]"]).given


def test_a_map_may_bring_new_keys():
    assert compose("sft", [*PROJECT, "dataset.columns={prompt:ask}"]).dataset.columns == {"prompt": "ask"}


def test_labels_are_taken_as_typed():
    config = compose("sft", ["tags=[v2, 2024, 数据, a b]", "notes=lower rate, as in ${last} week"])
    assert (config.tags, config.notes) == (["v2", "2024", "数据", "a b"], "lower rate, as in ${last} week")


def test_a_dict_config_may_have_keys_of_its_own_and_refer_to_its_parents():
    whole = OmegaConf.create(
        {
            "root": "d",
            "tuning": {"model": "qwen3_8b", "logger": {"level": 1}, "dataset": {"path": "${root}/a=b, c.csv"}},
        }
    )
    config = compose("sft", overrides_from_config(find_recipe("sft"), whole.tuning))
    assert (config.model.name, config.dataset.path) == ("Qwen/Qwen3-8B", "d/a=b, c.csv")


@pytest.mark.parametrize("overrides", [["model=qwen3_8b", "adapter=none"], ["adapter=dora", "quantization=nf4"]])
def test_a_dict_config_that_was_composed_from_our_files_gives_the_same_run(overrides):
    import hydra

    from recipes.config.presets import CONF

    overrides = [*overrides, "dataset.path=a.csv", "train.seed=3"]
    with hydra.initialize_config_dir(str(CONF), version_base="1.2"):
        composed = hydra.compose("dpo", overrides)
        config = compose("dpo", overrides_from_config(find_recipe("dpo"), composed))
        assert hydra.compose("sft").train.packing is False  # the caller's Hydra still works
        assert str(hydra.version.getbase()) == "1.2"

    assert config.model_dump() == compose("dpo", overrides).model_dump()
    assert "dataset.max_length" not in config.given
