"""What makes a run this run: the record in config.yaml, its fingerprint, and the folder name that follows."""

from __future__ import annotations

import hashlib
import json
import platform
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from recipes.compat.library_fields import own_fields
from recipes.config.plugins import code_digest, state_digest
from recipes.config.presets import is_built_in
from recipes.config.recipes import recipe_digest
from recipes.config.rewards import reward_digest
from recipes.core.config import Config
from recipes.core.plugin import Plugin
from recipes.core.run import BaseModel, Plan, PreparedData, Recipe, Teacher
from recipes.run_folder.migrate import DEFAULTS_VERSION
from recipes.run_folder.schema import FORMAT_VERSION, RunRecord

RUNS = Path("runs")
_LIBRARIES = ("tunewright", "torch", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "datasets")
# `train.*` keys that change how a run is computed or reported, but not the model that comes out.
_NEUTRAL = re.compile(
    r"(logging|log|ddp|dataloader|hub|trackio|activation|torch|save|eval)_.*"
    r"|report_to|run_name|project|push_to_hub|disable_tqdm|pad_to_multiple_of|precompute_ref_log_probs"
)


def describe(
    recipe: Recipe,
    config: Config,
    plan: Plan,
    model: BaseModel,
    data: PreparedData,
    plugins: Mapping[str, Plugin],
    teacher: Teacher | None,
) -> RunRecord:
    """The config as resolved, with the pinned model, the versions and the fingerprint under `run`."""
    record = config.model_dump(
        exclude={"recipe", "default_learning_rate", "output_dir", "fresh", "force", "hardware", "resume", "allow_code"}
    )
    record["dataset"]["max_length"] = data.max_length
    record["dataset"]["revision"] = data.revision
    if config.model.name == model.name:
        record["model"]["revision"] = model.revision
    record["train"]["learning_rate"] = config.learning_rate
    record["quantization"]["name"] = plan.quantization.value
    record["parallel"]["name"] = plan.parallel.value
    record["precision"] = plan.precision.value
    if teacher and teacher.model.name == config.teacher.name:
        record["teacher"]["revision"] = teacher.model.revision
    if not config.adapter.enabled:
        record["adapter"] = config.adapter.model_dump(include={"name", "vision"})

    result: dict[str, Any] = {
        "recipe": recipe.name,
        **({"recipe_code": recipe_digest(recipe)} if recipe.file else {}),
        "model": model.digest,
        "data": data.digest,
        **({"teacher": [teacher.model.digest, teacher.quantizer.name, config.teacher.replies]} if teacher else {}),
        **({"rewards": list(map(reward_digest, config.rewards))} if config.rewards else {}),
        **{key: record[key] for key in ("quantization", "adapter", "precision")},
        "train": _settings_that_matter(recipe, config),
        "plugins": [
            [
                code_digest(plugin),
                config.plugins[name] if name in config.plugins else state_digest(plugin),
            ]
            for name, plugin in plugins.items()
            if not is_built_in(config.plugins.get(name))
        ],
    }
    if config.final_weights != "last":  # so that older runs keep their names
        result["final_weights"] = config.final_weights
    run = {
        "format_version": FORMAT_VERSION,
        "defaults_version": DEFAULTS_VERSION,
        "recipe": recipe.name,
        **({"recipe_file": str(recipe.file), "ranked_by": recipe.ranked_by} if recipe.file else {}),
        "fingerprint": digest_of(result),
        "result": json.loads(json.dumps(result, default=str)),  # what the fingerprint is of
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
        "system_prompt": data.system_prompt,
        "prompt_pieces": list(data.prompt_pieces),
        "longest_reply": data.longest_reply,
        "has_thoughts": data.has_thoughts,
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _LIBRARIES}},
    }
    return RunRecord({"run": run, **record})


def _settings_that_matter(recipe: Recipe, config: Config) -> dict[str, Any]:
    """The `train.*` that can change the result. A newer key counts only when set, so older runs keep their names."""
    settings = {**config.trainer_settings, "batch_size": config.train.batch_size}
    if config.train.retain:
        settings["retain"] = config.train.retain
    if not settings.get("mask_truncated_completions"):
        settings.pop("mask_truncated_completions", None)
    # When the best model is kept, the steps at which models are scored and saved decide which one comes out.
    keeps_best = settings.get("load_best_model_at_end")
    own = own_fields(recipe.config_class)
    return {
        key: value
        for key, value in settings.items()
        if key in own or not _NEUTRAL.fullmatch(key) or (keeps_best and key.startswith(("save", "eval")))
    }


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def folder_name(*parts: str, digest: str) -> str:
    """A name that needs no quoting in a shell, such as `sft-smollm2-135m-dolly-1a2b3c4d`."""
    words = (re.sub(r"[^\w.]+", "-", part.lower()).strip("-.")[:48] for part in parts)
    return "-".join(filter(None, words))[:150] + f"-{digest[:8]}"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # as when running from a checkout that was not installed
        return None
