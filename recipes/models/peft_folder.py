"""Reads the folder of an adapter that plain PEFT saved: its settings under our config keys, and its base model."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from recipes.core.config import AdapterConfig, ModelConfig
from recipes.core.errors import UserError, first_line
from recipes.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from recipes.models.hub import fetch, is_cached, looks_like_hub_id

# The settings that shape an adapter but have no config key of ours, with PEFT's defaults. They are passed on to PEFT.
_PEFT_DEFAULTS = {
    "bias": "none",
    "use_rslora": False,
    "init_lora_weights": True,
    "rank_pattern": {},
    "alpha_pattern": {},
    "modules_to_save": None,
    "exclude_modules": None,
    "layers_to_transform": None,
    "target_parameters": None,
}
# The files that may come with tokenizer_config.json.
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
)
_WHOLE_EMBEDDINGS = re.compile(r"\.(embed_tokens|wte|lm_head)(\.base_layer)?\.weight$")


def find_peft_folder(name: str, revision: str | None) -> Path | None:
    """Return the folder of the adapter that `name` means, or None if `name` is not an adapter.

    `name` is a local folder or a hub id. An adapter on the hub is downloaded, with its tokenizer if it has one.
    """
    if Path(name, ADAPTER_CONFIG).is_file():
        return Path(name).resolve()
    if Path(name).exists() or not looks_like_hub_id(name) or is_cached(name, revision):
        return None

    config_file = None
    with suppress(UserError):  # the caller then takes the name for a model, meets the same trouble, and explains it
        config_file = fetch(name, ADAPTER_CONFIG, revision, optional=True)
    if config_file is None:
        return None

    commit = config_file.parent.name
    fetch(name, ADAPTER_WEIGHTS, commit)
    if fetch(name, "tokenizer_config.json", commit, optional=True):
        for filename in _TOKENIZER_FILES:
            fetch(name, filename, commit, optional=True)
    return config_file.parent


def has_tokenizer(folder: Path) -> bool:
    """Return whether an adapter's folder has a tokenizer. PEFT alone saves none."""
    return any(folder.glob("tokenizer*"))


def embedding_rows(folder: Path) -> int | None:
    """Return the number of rows of the embeddings in an adapter's file, or None if it has none or cannot be read.

    PEFT saves the embeddings whole once they have been resized.
    """
    from safetensors import SafetensorError, safe_open

    with suppress(OSError, SafetensorError), safe_open(folder / ADAPTER_WEIGHTS, "pt") as stored:
        for name in stored.keys():  # noqa: SIM118
            if _WHOLE_EMBEDDINGS.search(name):
                return stored.get_slice(name).get_shape()[0]
    return None


def read_peft_folder(folder: Path, model: ModelConfig, moved: Path | None = None) -> tuple[AdapterConfig, ModelConfig]:
    """Return the settings of the adapter in `folder`, and a copy of `model` that names the adapter's base model.

    `moved` is the base model's folder, if the user says that it is no longer where the adapter's config has it.
    """
    file = folder / ADAPTER_CONFIG
    try:
        stored = json.loads(file.read_bytes())
        _check_is_lora_for_text(stored, folder)
        settings = _adapter_settings(stored)
        base_name = stored["base_model_name_or_path"] or ""
        adapter = AdapterConfig.model_validate(settings)
        base_folder = moved or _find_local_base(base_name, folder)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} cannot be read ({first_line(error)}). Save the adapter again with PEFT.") from None

    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{folder} has no {ADAPTER_WEIGHTS}. Save the adapter again with a current version of PEFT.")
    if not base_folder and not looks_like_hub_id(base_name):
        raise UserError(
            f"the adapter in {folder} belongs to {base_name or 'a model that it does not name'}, which is not here. "
            f"Set base_model_name_or_path in {file} to that model's folder or hub id. "
            "chat, evaluate and export also take base=DIR."
        )
    base = model.model_copy(update={"name": str(base_folder or base_name), "revision": stored.get("revision")})
    return adapter, base


def _check_is_lora_for_text(stored: dict[str, Any], folder: Path) -> None:
    """Refuse an adapter whose config, `stored`, is not of LoRA for a causal language model."""
    peft_type = stored["peft_type"]
    if peft_type != "LORA":
        raise UserError(
            f"{folder} has an adapter of type {peft_type}, not LoRA. Merge it by PEFT, and name the result."
        )
    task = stored.get("task_type")
    if task not in (None, "CAUSAL_LM"):
        raise UserError(f"{folder} has an adapter for {task}, which writes no text. Name one for CAUSAL_LM.")


def _adapter_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Translate PEFT's adapter config into our `adapter.*` keys. Of PEFT's other settings, keep those that are set."""
    settings = {
        "r": stored["r"],
        "alpha": stored["lora_alpha"],
        "dropout": stored.get("lora_dropout", 0.0),
        "name": "lora",
        "target_modules": stored["target_modules"],
    }
    if stored.get("use_dora"):
        settings["name"] = "dora"
    for key, default in _PEFT_DEFAULTS.items():
        if stored.get(key) not in (default, None):
            settings[key] = stored[key]
    return settings


def _find_local_base(base_name: str, adapter_folder: Path) -> Path | None:
    """Return the folder `base_name`, looked for from the working folder and then beside the adapter's, or None."""
    if not base_name:
        return None
    for path in (Path(base_name), adapter_folder.parent / base_name):
        if path.is_dir():
            return path
    return None


def hide_local_base(folder: Path, name: str | None = None) -> None:
    """Replace the base model's absolute path in an adapter's config, since adapters are shared and paths name people.

    The base becomes `name` if that is given, and else a relative path.
    """
    file = folder / ADAPTER_CONFIG
    config = json.loads(file.read_bytes())
    if not name:
        base = Path(config.get("base_model_name_or_path") or "")
        if not base.is_absolute():
            return
        name = _private_path(base)
    config["base_model_name_or_path"] = name
    file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _private_path(base: Path) -> str:
    """Return the path to `base` from the working folder, from where plain PEFT then finds the base model.

    If that path would still name every folder from the root, or someone's home, return only the last name.
    The result starts with "./", so that it is never taken for a hub id.
    """
    shared_parent = Path(os.path.commonpath([base, Path.cwd()]))
    if shared_parent.name in ("", "home", "Users"):
        return f"./{base.name}"
    return f"./{os.path.relpath(base)}"
