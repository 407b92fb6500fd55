"""Finds the model that `model.name` means, and checks it without loading its weights."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from recipes.core.config import ModelConfig
from recipes.core.errors import UserError, missing_path
from recipes.core.run import BaseModel
from recipes.models.hub import fetch, looks_like_hub_id
from recipes.models.loading import checked_model_config
from recipes.models.prequantized import check_not_gguf

_SAMPLED_BYTES = 1 << 20  # from each end of a file, for its digest
_GENERATION_CONFIG = "generation_config.json"
# In config.json, a setting such as `attn_implementation` whose value has a slash, and so is a repository on the hub.
_NAMES_A_KERNEL = re.compile(r'_implementation\w*": (\{[^}]*|"[^"]*)/')


class UntrustedKernel(UserError):
    """A model's config names a kernel, which transformers would download and run."""


def check_model_name(name: str) -> None:
    """Refuse a `model.name` that is neither a model's folder nor shaped like a hub id. This needs no network."""
    path = Path(name)
    check_not_gguf(name)
    if path.is_file():
        raise UserError(f"model.name={name} is a file. Name the folder that holds the model's config.json.")
    if path.is_dir() and not (path / "config.json").is_file():
        raise UserError(f"model.name={name} has no config.json. Name a model's folder or a finished run's.")
    if not path.is_dir() and not looks_like_hub_id(name):
        raise UserError(missing_path("model.name", name))


def resolve_model(model: ModelConfig, adapter: Path | None = None, *, allows_kernel: bool = False) -> BaseModel:
    """Pin the model to an absolute folder or a hub commit, and return it with the facts that its config gives.

    Refuse a model that cannot be trained as a causal language model, or that would run code which is not trusted.
    `adapter` is the folder of an adapter that the run continues. It becomes part of the digest.
    """
    if Path(model.name).is_dir():
        name = str(Path(model.name).resolve())
        config_file = Path(name, "config.json")
        revision = None
        digest = folder_digest(Path(name))
    else:
        name = model.name
        config_file = _fetch_config(name, model.revision)
        revision = config_file.parent.name  # the cache keeps each commit's files in a folder of that name
        digest = revision

    stored_config = _read_config(config_file)
    if _NAMES_A_KERNEL.search(json.dumps(stored_config)) and not (model.trust_remote_code or allows_kernel):
        raise UntrustedKernel(
            f"the config of {model.name} names a kernel on the hub, which is code. "
            "Read it, then allow it with model.trust_remote_code=true."
        )
    text_config = checked_model_config(name, revision, stored_config, model.trust_remote_code).get_text_config()

    if adapter:
        digest += f"+{folder_digest(adapter)}"
    return BaseModel(
        name=name,
        revision=revision,
        digest=digest,
        model_type=text_config.model_type,
        max_positions=getattr(text_config, "max_position_embeddings", None),
        rope_changes_after=_longrope_threshold(text_config),
        has_router=hasattr(text_config, "output_router_logits"),
        vocabulary_size=getattr(text_config, "vocab_size", None),
        hidden_size=getattr(text_config, "hidden_size", None),
        stop_token_ids=_stop_token_ids(name, revision, text_config),
        adapter=adapter,
    )


def folder_digest(folder: Path) -> str:
    """Return a digest that tells one model's or adapter's folder from another.

    It covers the name, the size and both ends of each weight and config file, since reading all would take minutes.
    """
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in (".safetensors", ".bin") or path.name in ("config.json", "adapter_config.json"):
            size = path.stat().st_size
            with path.open("rb") as file:
                digest.update(f"{path.name} {size}".encode() + file.read(_SAMPLED_BYTES))
                file.seek(max(0, size - _SAMPLED_BYTES))
                digest.update(file.read())
    return digest.hexdigest()[:16]


def _fetch_config(name: str, revision: str | None) -> Path:
    """Return the cached copy of a hub model's config.json, and refuse a repository that has none."""
    file = fetch(name, "config.json", revision)
    if file is None:
        raise UserError(f"{name} has no config.json, so it is not a transformers model. Name one that has.")
    return file


def _read_config(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_text(encoding="utf-8"))
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}. Copy or download the model again.") from None


def _longrope_threshold(text_config: Any) -> int | None:
    """Return the length in tokens beyond which a LongRoPE model changes its rotary frequencies, or None for others."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings")
    return None


def _stop_token_ids(name: str, revision: str | None, text_config: Any) -> tuple[int, ...]:
    """Return the ids that end the model's replies, each once: those of its generation config, and then its config's."""
    ids: list[int | None] = []
    for eos in (_eos_of_generation_config(name, revision), getattr(text_config, "eos_token_id", None)):
        if isinstance(eos, list):
            ids += eos
        else:
            ids.append(eos)
    return tuple(dict.fromkeys(token_id for token_id in ids if token_id is not None))


def _eos_of_generation_config(name: str, revision: str | None) -> int | list[int] | None:
    """Return `eos_token_id` from the model's generation_config.json, or None if that is missing or unreadable."""
    file: Path | None = Path(name, _GENERATION_CONFIG)
    if revision:  # the model is on the hub
        file = fetch(name, _GENERATION_CONFIG, revision, optional=True)
    if file is None:
        return None
    try:
        return json.loads(file.read_bytes()).get("eos_token_id")
    except (OSError, ValueError):
        return None
