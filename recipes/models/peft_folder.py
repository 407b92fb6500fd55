"""An adapter that plain PEFT saved, read as data: its shape in our keys, and the model that it belongs to."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from recipes.core.config import AdapterConfig, ModelConfig
from recipes.core.errors import UserError, first_line
from recipes.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from recipes.models.hub import fetch, is_cached, looks_like_hub_id

# What else decides its shape, with PEFT's defaults.
_PASSED_ON = {"bias": "none", "use_rslora": False, "init_lora_weights": True, "rank_pattern": {}, "alpha_pattern": {}}
_PASSED_ON |= dict.fromkeys(("modules_to_save", "exclude_modules", "layers_to_transform", "target_parameters"))
_OF_A_TOKENIZER = ["tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "chat_template.jinja"]
_OF_A_TOKENIZER += ["special_tokens_map.json", "added_tokens.json"]
_WHOLE_EMBEDDINGS = re.compile(r"\.(embed_tokens|wte|lm_head)(\.base_layer)?\.weight$")


def find_peft_folder(name: str, revision: str | None) -> Path | None:
    """The folder of that name, or the cache's copy of that hub id, if it is an adapter."""
    if Path(name, ADAPTER_CONFIG).is_file():
        return Path(name).resolve()
    if Path(name).exists() or not looks_like_hub_id(name) or is_cached(name, revision):
        return None
    config = None
    with suppress(UserError):  # whoever takes it for a model meets the same trouble, and explains it
        config = fetch(name, ADAPTER_CONFIG, revision, optional=True)
    if config is None:
        return None
    commit = config.parent.name
    fetch(name, ADAPTER_WEIGHTS, commit)
    for file in _OF_A_TOKENIZER if fetch(name, "tokenizer_config.json", commit, optional=True) else ():
        fetch(name, file, commit, optional=True)
    return config.parent


def has_tokenizer(folder: Path) -> bool:
    """PEFT alone saves none."""
    return any(folder.glob("tokenizer*"))


def embedding_rows(folder: Path) -> int | None:
    """Once the embeddings have been resized, PEFT saves them whole."""
    from safetensors import SafetensorError, safe_open

    with suppress(OSError, SafetensorError), safe_open(folder / ADAPTER_WEIGHTS, "pt") as stored:
        for name in filter(_WHOLE_EMBEDDINGS.search, stored.keys()):
            return stored.get_slice(name).get_shape()[0]
    return None


def read_peft_folder(folder: Path, model: ModelConfig, moved: Path | None = None) -> tuple[AdapterConfig, ModelConfig]:
    file = folder / ADAPTER_CONFIG
    try:
        stored = json.loads(file.read_bytes())
        if (kind := stored["peft_type"]) != "LORA":
            raise UserError(f"{folder} has an adapter of type {kind}, not LoRA. Merge it by PEFT, and name the result.")
        if (task := stored.get("task_type")) not in (None, "CAUSAL_LM"):
            raise UserError(f"{folder} has an adapter for {task}, which writes no text. Name one for CAUSAL_LM.")
        shape = {"r": stored["r"], "alpha": stored["lora_alpha"], "dropout": stored.get("lora_dropout", 0.0)}
        shape |= {"name": "dora" if stored.get("use_dora") else "lora", "target_modules": stored["target_modules"]}
        shape |= {key: stored[key] for key, usual in _PASSED_ON.items() if stored.get(key) not in (usual, None)}
        named, adapter = stored["base_model_name_or_path"] or "", AdapterConfig.model_validate(shape)
        base = moved or next((path for path in (Path(named), folder.parent / named) if named and path.is_dir()), None)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} cannot be read ({first_line(error)}). Save the adapter again with PEFT.") from None
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{folder} has no {ADAPTER_WEIGHTS}. Save the adapter again with a PEFT of today.")
    if not (base or looks_like_hub_id(named)):
        raise UserError(
            f"the adapter in {folder} belongs to {named or 'a model that it does not name'}, which is not here. "
            f"Set base_model_name_or_path in {file} to that model's folder or hub id. "
            "chat, evaluate and export also take base=DIR."
        )
    return adapter, model.model_copy(update={"name": str(base or named), "revision": stored.get("revision")})


def hide_local_base(folder: Path, name: str | None = None) -> None:
    """Replace the absolute path of an adapter's base, since an adapter is handed on and a path names people.

    Without a `name`, it becomes the path from the working folder, where plain PEFT then finds the base. A path that
    would still name every folder from the root, or someone's home, becomes its last name.
    """
    file = folder / ADAPTER_CONFIG
    config = json.loads(file.read_bytes())
    base = Path(config.get("base_model_name_or_path") or "")
    if not name and not base.is_absolute():
        return
    if not name:
        is_nearby = Path(os.path.commonpath([base, Path.cwd()])).name not in ("", "home", "Users")
        name = f"./{os.path.relpath(base) if is_nearby else base.name}"  # with the dot, it is never taken for a hub id
    file.write_text(json.dumps(config | {"base_model_name_or_path": name}, indent=2) + "\n", encoding="utf-8")
