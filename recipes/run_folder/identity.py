"""What makes a run this run: the record in config.yaml, its fingerprint, and the folder name that follows."""

from __future__ import annotations

import hashlib
import json
import platform
import re
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from recipes.compat.library_fields import own_fields
from recipes.config.plugins import code_digest, state_digest
from recipes.config.presets import is_built_in
from recipes.config.recipes import recipe_digest
from recipes.core.config import Config
from recipes.core.plugin import Plugin
from recipes.core.run import BaseModel, Component, Plan, PreparedData, Recipe
from recipes.run_folder.migrate import DEFAULTS_VERSION
from recipes.run_folder.schema import FORMAT_VERSION, RunRecord

RUNS = Path("runs")
_LONGEST_WORD = 48  # characters, in a folder's name
_LONGEST_NAME = 150
_NOT_RECORDED = {"recipe", "default_learning_rate", "output_dir", "fresh", "force", "hardware", "resume", "allow_code"}
_LIBRARIES = ("tunewright", "torch", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "datasets")
# `train.*` keys that change how a run is computed or reported, but not the model that comes out.
_NEUTRAL = re.compile(
    r"(logging|log|ddp|dataloader|hub|trackio|activation|torch|save|eval)_.*"
    r"|report_to|run_name|project|push_to_hub|disable_tqdm|pad_to_multiple_of|precompute_ref_log_probs"
)


def make_record(
    recipe: Recipe,
    config: Config,
    plan: Plan,
    model: BaseModel,
    data: PreparedData,
    plugins: Mapping[str, Plugin],
    components: Sequence[Component],
) -> RunRecord:
    """Return the record of a new run: every setting as it was resolved, and the `run` section with the fingerprint."""
    settings = _resolved_settings(config, plan, model, data, components)
    fingerprinted = _what_decides_the_result(recipe, config, settings, model, data, plugins, components)

    run: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "defaults_version": DEFAULTS_VERSION,
        "recipe": recipe.name,
    }
    if recipe.file:
        run["recipe_file"] = str(recipe.file)
        run["ranked_by"] = recipe.ranked_by
    run |= {
        "fingerprint": digest_of(fingerprinted),
        "result": json.loads(json.dumps(fingerprinted, default=str)),
        "steps": config.steps(len(data.train)),
        "auto_settings": config.reasons,
        "started_in": str(Path.cwd()),
        "data_fingerprint": data.digest,
        "base_model": model.name,
        "base_revision": model.revision,
        "base_digest": model.digest.partition("+")[0],
        "added_token_ids": list(dict.fromkeys([*data.added_token_ids, *model.adapter_token_ids])),
        "template_options": dict(data.template_options),
        "template_digest": digest_of(data.tokenizer.chat_template),
        "classes": list(data.classes),
        "reply_schema": data.reply_schema and json.dumps(data.reply_schema, ensure_ascii=False),
        "system_prompt": data.system_prompt,
        "prompt_pieces": list(data.prompt_pieces),
        "longest_reply": data.longest_reply,
        "has_thoughts": data.has_thoughts,
        "versions": _versions(),
    }
    return RunRecord({"run": run, **settings})


def digest_of(value: Any) -> str:
    """Return 16 hex digits that stand for a value. The order of a dictionary's keys does not count."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def folder_name(*parts: str, digest: str) -> str:
    """Return a name that needs no quoting in a shell, such as `sft-smollm2-135m-dolly-1a2b3c4d`."""
    words = []
    for part in parts:
        word = re.sub(r"[^\w.]+", "-", part.lower()).strip("-.")[:_LONGEST_WORD]
        if word:
            words.append(word)
    return "-".join(words)[:_LONGEST_NAME] + f"-{digest[:8]}"


def _resolved_settings(
    config: Config, plan: Plan, model: BaseModel, data: PreparedData, components: Sequence[Component]
) -> dict[str, Any]:
    """Return the settings for config.yaml, with what the plan and the data chose for `auto`, and with hub commits."""
    settings = config.model_dump(exclude=_NOT_RECORDED)
    settings["dataset"]["max_length"] = data.max_length
    settings["dataset"]["revision"] = data.revision
    if config.model.name == model.name:
        settings["model"]["revision"] = model.revision
    settings["train"]["learning_rate"] = config.learning_rate
    settings["quantization"]["name"] = plan.quantization.value
    settings["parallel"]["name"] = plan.parallel.value
    settings["precision"] = plan.precision.value
    for component in components:
        for name, value in component.pinned_settings().items():
            settings[component.key][name] = value
    if not config.adapter.enabled:
        settings["adapter"] = config.adapter.model_dump(include={"name", "vision"})
    return settings


def _what_decides_the_result(
    recipe: Recipe,
    config: Config,
    settings: dict[str, Any],
    model: BaseModel,
    data: PreparedData,
    plugins: Mapping[str, Plugin],
    components: Sequence[Component],
) -> dict[str, Any]:
    """Return the digests and settings on which the trained model depends. The fingerprint is a digest of these.

    A new key may be added only where it is set, or every existing run would get another folder name.
    """
    result: dict[str, Any] = {"recipe": recipe.name}
    if recipe.file:
        result["recipe_code"] = recipe_digest(recipe)
    result["model"] = model.digest
    result["data"] = data.digest
    for component in components:
        result[component.key] = component.identity()

    for key in ("quantization", "adapter", "precision"):
        result[key] = settings[key]
    result["train"] = _train_settings_that_matter(recipe, config)
    result["plugins"] = _own_plugin_digests(config, plugins)
    if config.final_weights != "last":
        result["final_weights"] = config.final_weights
    return result


def _train_settings_that_matter(recipe: Recipe, config: Config) -> dict[str, Any]:
    """Return the `train.*` settings that can change the trained model."""
    settings = {**config.trainer_settings, "batch_size": config.train.batch_size}
    # These two count only where they are set, so that runs without them keep their folder names.
    if config.train.retain:
        settings["retain"] = config.train.retain
    if not settings.get("mask_truncated_completions"):
        settings.pop("mask_truncated_completions", None)

    keeps_best = settings.get("load_best_model_at_end")
    fields_of_recipe = own_fields(recipe.config_class)
    that_matter = {}
    for key, value in settings.items():
        # When the best model is kept, the steps at which models are scored and saved decide which one comes out.
        decides_the_best = keeps_best and key.startswith(("save", "eval"))
        if key in fields_of_recipe or decides_the_best or not _NEUTRAL.fullmatch(key):
            that_matter[key] = value
    return that_matter


def _own_plugin_digests(config: Config, plugins: Mapping[str, Plugin]) -> list[list[Any]]:
    """Return a pair for each plugin that is not built in: a digest of its code, and its options or its state."""
    digests: list[list[Any]] = []
    for name, plugin in plugins.items():
        if name not in config.plugins:  # it was handed to `recipes.train` as an instance
            digests.append([code_digest(plugin), state_digest(plugin)])
        elif not is_built_in(config.plugins[name]):
            digests.append([code_digest(plugin), config.plugins[name]])
    return digests


def _versions() -> dict[str, str | None]:
    """Return the versions of Python and of the libraries that a run depends on."""
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in _LIBRARIES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:  # as when running from a checkout that was not installed
            versions[package] = None
    return versions
