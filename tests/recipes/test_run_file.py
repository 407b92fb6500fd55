"""A run from one YAML file: in our keys, a run's own, TRL's and the alignment handbook's."""

import dataclasses
import importlib
import json
from pathlib import Path

import pytest
import yaml

from recipes.config.recipes import find_recipe
from recipes.core.errors import UserError
from tests.support.commands import answer, command
from tests.support.runs import Result, compose_run, train_here
from tests.support.tiny import CHATML, EXAMPLES, PAIRS, make_model, write_rows


def said(role, text):
    return [{"role": role, "content": text}]


CHATS = [{"messages": said("user", row["prompt"]) + said("assistant", row["completion"])} for row in EXAMPLES]
ROWS = {
    "messages": CHATS,
    "exchanges": [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in CHATS],
    "plain": [row | {"completion": f" {row['completion']}"} for row in EXAMPLES],
    "text": [{"text": row["completion"] * 3, "label": 1} for row in EXAMPLES],
    "pairs": [
        {side: said("user", row["prompt"]) + said("assistant", row[side]) for side in ("chosen", "rejected")}
        for row in PAIRS
    ],
    "plain pairs": [row | {side: f" {row[side]}" for side in ("chosen", "rejected")} for row in PAIRS],
}
COMMON = """
dataset_name: rows
use_cpu: true
bf16: false
learning_rate: 1e-2
max_steps: 2
logging_steps: 1
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
report_to: none
save_strategy: "no"
"""


def config_of(text, *overrides, recipe="sft"):
    Path("run.yaml").write_text(text, encoding="utf-8")
    return compose_run(find_recipe(recipe), ["run.yaml", *overrides])


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("recipe", "rows", "more"),
    [
        ("sft", "messages", "use_peft: true\nlora_r: 4\nlora_target_modules: all-linear\n"),
        ("sft", "exchanges", "gradient_checkpointing: true\n"),
        ("sft", "plain", ""),
        ("sft", "text", "max_length: 12\n"),
        ("dpo", "pairs", "beta: 0.5\nloss_type: [sigmoid, ipo]\n"),
        ("dpo", "plain pairs", ""),
    ],
)
def test_a_file_of_trls_gives_trls_losses(tiny_model, recipe, rows, more, monkeypatch):
    write_rows(Path("rows/train.jsonl"), ROWS[rows][:8])
    Path("run.yaml").write_text(f"model_name_or_path: {tiny_model}{COMMON}{more}")
    _, said = command(recipe, "run.yaml", "output_dir=ours")
    assert "train.batch_size=8  (4 rows a device x 2 accumulated x 1 device" in said

    script, logged = importlib.import_module(f"trl.scripts.{recipe}"), []
    monkeypatch.setattr("transformers.PrinterCallback.on_log", lambda *_, logs, **__: logged.append(logs))
    # TRL's parser rewrites the types of the config's fields in place, which later tests would see.
    for field in dataclasses.fields(getattr(importlib.import_module("trl"), f"{recipe.upper()}Config")):
        monkeypatch.setattr(field, "type", field.type)
    arguments = ["--config", "run.yaml", "--output_dir", "theirs", "--disable_tqdm", "true"]
    script.main(*script.make_parser().parse_args_and_config(arguments))
    steps = 1 if "use_peft" in more else 2  # an adapter's random start is another
    assert Result(Path("ours")).losses[:steps] == pytest.approx([one["loss"] for one in logged[:steps]], abs=1e-4)


HANDBOOK = {
    "torch_dtype": None,
    "model_revision": "main",
    "attn_implementation": "flash_attention_2",
    "chat_template": CHATML.replace("message.role", "message.role | upper"),
    "dataset_num_proc": 12,
    "do_eval": True,
    "eval_strategy": "epoch",
    "gradient_checkpointing": True,
    "gradient_checkpointing_kwargs": {"use_reentrant": False},
    "log_level": "info",
    "lr_scheduler_type": "cosine_with_min_lr",
    "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
    "num_train_epochs": 1,
    "output_dir": "out",
    "overwrite_output_dir": True,
    "per_device_eval_batch_size": 8,
    "warmup_ratio": 0.1,
}


@pytest.mark.parametrize(
    ("recipe", "rows", "more", "counts"),
    [
        ("sft", "messages", {"dataset_mixer": {"rows": 1.0}, "dataset_splits": ["train_sft", "test_sft"]}, (11, 2)),
        (
            "dpo",
            "pairs",
            {
                "max_prompt_length": 8,
                "dataset_mixture": {
                    "datasets": [
                        {
                            "id": "rows",
                            "config": "default",
                            "split": split,
                            "columns": ["chosen", "rejected"],
                            "weight": 1.0,
                        }
                        for split in ("train_sft", "test_sft")
                    ],
                    "test_split_size": 3,
                },
            },
            (10, 3),
        ),
    ],
)
def test_the_handbooks_recipes_run(tiny_model, recipe, rows, more, counts):
    for split, part in {"train_sft": slice(11), "test_sft": slice(11, 13), "test_gen": slice(13, 16)}.items():
        write_rows(Path(f"rows/{split}.jsonl"), ROWS[rows][part])
    Path("run.yaml").write_text(yaml.safe_dump({"model_name_or_path": "someone/large"} | HANDBOOK | more))
    _, told = command(recipe, "run.yaml", f"model.name={tiny_model}")
    assert all(key in told for key in HANDBOOK.keys() - {"output_dir"} | more.keys())
    data = Result(Path("out")).summary["data"]
    assert (data["train_rows"], data["held_out_rows"]) == counts
    assert "upper" in Path("out/model/chat_template.jinja").read_text()


def test_a_runs_own_config_repeats_it(tiny_model):
    Path("rows.csv").write_text("a,b\n" + "".join(f"{row['prompt']},{row['completion']}\n" for row in EXAMPLES))
    settings = ["dataset.path=rows.csv", "dataset.prompt=${a}: '{b}'", "dataset.completion=[b,a]", "adapter=dora"]
    first = train_here("sft", f"model.name={tiny_model}", *settings, "train.batch_size=8", "output_dir=first")
    command("sft", "first/config.yaml", "output_dir=second")
    assert Result(Path("second")).losses == first.losses
    one, other = (yaml.safe_load(Path(name, "config.yaml").read_text()) for name in ("first", "second"))
    assert one["run"].pop("command") != other["run"].pop("command")
    assert one == other

    one["plugins"]["mine"] = {"_target_": "tests.support.probes.Missing"}
    with pytest.raises(UserError, match="allow_code=true"):
        config_of(yaml.safe_dump(one))


def test_our_keys_may_be_nested_or_dotted_and_the_command_has_the_last_word():
    text = (
        "\ufeffmodel: llama2_7b\r\nspeed: off\r\ntrain: {learning_rate: 2e-5, seed: 1}\r\ndataset.prompt: 'a, {b}'\r\n"
    )
    config = config_of(text, "train.seed=2")
    assert (config.model.quantization, config.speed, config.dataset.prompt) == ("nf4", "off", "a, {b}")
    assert (config.learning_rate, config.train.seed, config.adapter.name) == (2e-5, 2, "lora")


def test_a_per_device_batch_counts_the_devices_that_are_named():
    text = "per_device_train_batch_size: 2\ngradient_accumulation_steps: 3\n"
    assert [config_of(text, *more).train.batch_size for more in ([], ["devices=4"])] == [6, 24]


GRPO = "model_name_or_path: a/b\nnum_generations: 4\nper_device_train_batch_size: 4\ngradient_accumulation_steps: 2\n"


def test_a_grpo_file_has_trls_batch_and_lengths():
    config = config_of(GRPO + "reward_funcs: [my.file.polite]\nsystem_prompt: Be brief.", recipe="grpo")
    theirs = importlib.import_module("trl").GRPOConfig(
        use_cpu=True, bf16=False, num_generations=4, per_device_train_batch_size=4, gradient_accumulation_steps=2
    )
    assert config.train.batch_size == theirs.generation_batch_size // theirs.num_generations == 2
    for key in ("max_completion_length", "num_generations_eval", "mask_truncated_completions", "learning_rate"):
        assert config.trainer_settings[key] == getattr(theirs, key)
    assert (config.rewards, config.dataset.system_prompt) == (["my/file.py:polite"], "Be brief.")
    with pytest.raises(UserError, match="no whole number of groups of 3"):
        config_of(GRPO.replace("generations: 4", "generations: 3"), recipe="grpo")
    with pytest.raises(UserError, match=r"rewards=FILE\.py:FUNCTION"):
        config_of(GRPO + "reward_funcs: [accuracy_reward]", recipe="grpo")


def test_one_of_our_keys_in_trls_file_keeps_trls_defaults():
    assert config_of(GRPO + "dataset.system_prompt: Be brief.", recipe="grpo").adapter.name == "none"


@pytest.mark.parametrize("row", [{"prompt": "red"}, {"prompt": "red", "answer": 5}])
def test_a_plain_prompt_gets_no_template_in_grpo_either(tiny_model, row):
    Path("run.yaml").write_text(f"{GRPO}dataset_name: {write_rows(Path('rows.jsonl'), [row])}")
    (shown,) = answer("preview", "recipe=grpo", "run.yaml", f"model.name={tiny_model}", "rewards=valid_json")["rows"]
    assert (shown["prompt"], shown["reference"]) == ("red", "5" if "answer" in row else None)


def test_a_max_length_of_null_is_no_limit():
    model, rows = make_model(Path("long"), max_position_embeddings=8192), [{"text": "red cat " * 1500}]
    text = f"model_name_or_path: {model}\ndataset_name: {write_rows(Path('rows.jsonl'), rows)}\nmax_length: null"
    Path("run.yaml").write_text(text)
    report = answer("preview", "run.yaml", "show=0")
    assert (report["max_length"], report["truncated"]) == (8192, 0)


@pytest.fixture
def under_deepspeed(monkeypatch):
    variables = {"ACCELERATE_DYNAMO_BACKEND": "NO", "ACCELERATE_USE_DEEPSPEED": "true", "RANK": "0", "WORLD_SIZE": "2"}
    for name, value in (variables | {"ACCELERATE_DEEPSPEED_CONFIG_FILE": "ds.json"}).items():
        monkeypatch.setenv(name, value)

    def config_with(file, *overrides):
        Path("ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}} | file))
        return compose_run(find_recipe("sft"), overrides)

    return config_with


def test_a_deepspeed_files_settings_are_honoured_and_the_command_has_the_last_word(under_deepspeed):
    adam = {"type": "AdamW", "params": {"lr": "auto", "betas": [0.8, 0.9], "weight_decay": 0.1}}
    file = {"bf16": {"enabled": True}, "fp16": {"enabled": "auto"}, "gradient_clipping": 0.5, "optimizer": adam}
    file |= {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 4}
    config = under_deepspeed(file, "train.max_grad_norm=2")
    assert (config.precision, config.train.batch_size, config.train.learning_rate) == ("bf16", 24, "auto")
    assert [config.trainer_settings[key] for key in ("max_grad_norm", "adam_beta1", "weight_decay")] == [2, 0.8, 0.1]


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        ({"gradient_accumulation_steps": 4}, "train.batch_size"),
        ({"optimizer": {"type": "Lamb"}}, "train.optim"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "train.lr_scheduler_type"),
    ],
)
def test_a_deepspeed_setting_that_cannot_be_honoured_names_our_key(under_deepspeed, file, setting):
    with pytest.raises(UserError, match=f"ds.json: .*{setting}="):
        under_deepspeed(file)
    assert setting in under_deepspeed(file, f"{setting}={8 if 'batch' in setting else 'linear'}").given


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("deepspeed: ds.json\nlerning_rate: 1", "(?s)deepspeed cannot be honoured.*parallel=.*lerning_rate cannot"),
        ("bnb_4bit_quant_type: fp4", "bnb_4bit_quant_type: fp4 cannot be honoured"),
        ("dataset_mixer: {a/b: 0.5}", "share 0.5 of a/b cannot be honoured"),
        ("datasets: [{path: a/b, type: alpaca}]", "take `type` out"),
        ("max_samples: 9\nfinetuning_type: lora", "(?s)Use dataset.max_rows.*Use adapter="),
        ("saves_per_epoch: 1\nevals_per_epoch: 2", "(?s)save_strategy=epoch.*eval_strategy=epoch"),
        ("micro_batch_size: 2", "Use train.batch_size"),
        ("save_epochs: 2\nmax_tokens: 9", "(?s)save_epochs [^.]*. Take it out.*max_tokens [^.]*. Take it out"),
        ("dataset: notes,letters", "run.yaml: dataset: notes,letters is not a preset.*dataset.path.*dataset.mix"),
        ("train: {seeed: 1}", "Did you mean train.seed"),
        ("seed: 1\nseed: 2", "seed is given twice"),
        ("a: [", "line 1"),
        ("- 1", "has no settings"),
        ("a: &a [*a]", "alias"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(text, expected):
    with pytest.raises(UserError, match=expected):
        config_of(text)


@pytest.mark.slow
@pytest.mark.processes
def test_a_sweep_goes_into_its_experiments_folder(small_run):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\noutput_dir: mine\n")
    command("sft", "-m", "experiment=mine", *small_run["sft"], "train.max_steps=1")
    assert [json.loads(file.read_text())["steps"] for file in Path("mine").glob("*/summary.json")] == [1]
