"""Which config keys exist, and where to send the user who typed another."""

from __future__ import annotations

import difflib

from recipes.compat.library_fields import library_fields
from recipes.config.peer_keys import PEER_KEYS
from recipes.config.recipes import find_recipe
from recipes.core.config import RECIPES, Config, Section
from recipes.core.run import Recipe

GROUPS = ("model", "dataset", "quantization", "adapter", "parallel", "experiment")
# Below these, any key may stand.
_FREE = ("plugins", "hydra", "dataset.columns", "dataset.keep", "needs")
NO_HINT = "`--cfg job` lists the keys."
_LETTERS_IN_A_SLIP = 2  # that are left out or added. Two that change places are one of each
_OF_SOME_RECIPES = ("teacher", "rewards")

_BATCH = "train.batch_size, the rows per step over all ranks (train.micro_batch_size limits the rows computed at once)"
_TOKEN = "the HF_TOKEN environment variable or `hf auth login`, which keep the token out of files and logs"
_LAYOUT = "parallel= and devices="

# Names that one of our keys owns, or that older versions and other tools use, with what to use instead.
_INSTEAD = {
    _BATCH: "per_device_train_batch_size per_gpu_train_batch_size train_batch_size gradient_accumulation_steps "
    "average_tokens_across_devices dataloader_drop_last",
    "train.micro_batch_size": "per_device_eval_batch_size eval_batch_size auto_find_batch_size "
    "precompute_ref_batch_size",
    "dataset.max_length": "max_length max_seq_length max_seq_len max_completion_length cutoff_len "
    "sequence_len block_size truncation_mode",
    "dataset.train_on": "completion_only_loss assistant_only_loss train_on_inputs",
    "dataset.columns, as in dataset.columns.text=COLUMN": "dataset_text_field",
    "dataset.path": "dataset_name train_file data_files data_path dataset_kwargs dataset_num_proc",
    "dataset.eval_fraction": "test_size val_size val_set_size do_eval eval_on_start eval_packing",
    "model.name": "model_name model_name_or_path model_id base_model base_model_name_or_path",
    "model.chat_template": "chat_template_path eos_token pad_token",
    "model.trust_remote_code": "trust_remote_code",
    "model.revision": "revision",
    "the model.* keys, or a plugin's model_arguments": "model_init_kwargs",
    "precision=": "bf16 fp16 bf16_full_eval fp16_full_eval torch_dtype dtype mixed_precision",
    "quantization=": "load_in_4bit load_in_8bit quantization_config",
    _LAYOUT: "device_map fsdp fsdp_config deepspeed parallelism_config accelerator_config use_cpu no_cuda local_rank",
    "speed=": "padding_free",
    "adapter=": "use_peft use_dora peft_type task_type",
    "adapter.r": "lora_r lora_rank",
    "adapter.alpha": "lora_alpha",
    "adapter.dropout": "lora_dropout",
    "adapter.target_modules": "lora_target_modules",
    "output_dir=": "output_dir logging_dir",
    "fresh=true to start another run": "overwrite_output_dir",
    "the same command again, or resume=DIR": "resume_from_checkpoint",
    "train.eval_strategy": "evaluation_strategy",
    "train.warmup_steps, which takes a share such as 0.03 too": "warmup_ratio",
    "train.activation_checkpointing": "gradient_checkpointing",
    "train.activation_checkpointing_kwargs": "gradient_checkpointing_kwargs",
    "train.learning_rate": "lr",
    "train.num_train_epochs": "epochs num_epochs",
    "train.seed, by which rows are shuffled": "shuffle_dataset",
    "num_tokens in metrics.jsonl": "include_num_input_tokens_seen",
    _TOKEN: "hub_token token hf_token use_auth_token",
}
_REDIRECTED = {name: instead for instead, names in _INSTEAD.items() for name in names.split()}


def library_keys(recipe: Recipe) -> dict[str, str]:
    """The keys that are handed to TRL and PEFT under their own names, with their annotations."""
    return {
        f"{section}.{name}": annotation
        for section, library in (("train", recipe.config_class), ("adapter", "LoraConfig"))
        for name, annotation in library_fields(library).items()
        if name not in _REDIRECTED or f"{section}.{name}" in recipe.own_keys
    }


def our_keys() -> dict[str, str]:
    """The keys of the typed config, with the values that each takes."""
    keys = {}
    for name, field in Config.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys.update(
                {f"{name}.{key}": inner.description or "" for key, inner in field.annotation.model_fields.items()}
            )
        elif field.description:
            keys[name] = field.description
    return keys


def key_problem(recipe: Recipe, key: str) -> str | None:
    """Why `key` cannot be set in this recipe, with the fix, or None if it can."""
    if (section := key.partition(".")[0]) in _OF_SOME_RECIPES and section not in recipe.own_keys:
        return _of_another(recipe, key, next(name for name in RECIPES if section in find_recipe(name).own_keys))
    known = {*our_keys(), *library_keys(recipe)}
    owner = ".".join(key.split(".")[:2])  # some keys hold maps, as in train.lr_scheduler_kwargs.min_lr
    if key in known or owner in known or any(f"{key}.".startswith(f"{free}.") for free in _FREE):
        return None
    if any(name.startswith(f"{key}.") for name in known):
        return None
    return _not_a_key(recipe, key, known)


def _not_a_key(recipe: Recipe, key: str, known: set[str]) -> str:
    """Say what to use in place of a key that this recipe lacks."""
    leaf = key.rpartition(".")[2]
    if leaf in _REDIRECTED:
        return f"{key} is not a key here. Use {_REDIRECTED[leaf]}."
    if leaf in PEER_KEYS and not any(name.endswith(f".{leaf}") for name in known):
        return f"{key} is not a key here. Use {PEER_KEYS[leaf]}."
    other = next((name for name in RECIPES if key in library_keys(find_recipe(name))), None)
    if other:
        return _of_another(recipe, key, other)
    meant = [name for name in sorted(known) if name.rpartition(".")[2] == leaf and leaf != "name"]
    if not meant:
        close = difflib.get_close_matches(key, [*known, *GROUPS], n=3, cutoff=0.7)
        meant = [name for name in close if _is_a_slip_for(leaf, name.rpartition(".")[2])][:1]
    hint = f"Did you mean {' or '.join(meant)}?" if meant else NO_HINT
    return f"unknown key {key}. {hint}"


def _is_a_slip_for(typed: str, known: str) -> bool:
    """Whether it is that name cut short or mistyped. A name that merely looks alike has another meaning."""
    changes = [part for part in difflib.ndiff(typed, known) if not part.startswith(" ")]
    return len(changes) <= _LETTERS_IN_A_SLIP or known.startswith(typed)


def _of_another(recipe: Recipe, key: str, other: str) -> str:
    own = recipe.file or f"recipes.{recipe.name}"
    return f"{key} is a key of recipes.{other}, not of {own}. A preview or plan takes recipe={other}."
