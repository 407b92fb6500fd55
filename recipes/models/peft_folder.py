"""An adapter that plain PEFT saved, read as data: its shape in our keys, and the model that it belongs to."""

from __future__ import annotations

import json
from pathlib import Path

from recipes.core.config import AdapterConfig, ModelConfig
from recipes.core.errors import UserError, first_line
from recipes.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from recipes.models.hub import looks_like_hub_id

# What else decides its shape, with PEFT's defaults.
_PASSED_ON = {"bias": "none", "use_rslora": False, "init_lora_weights": True, "rank_pattern": {}, "alpha_pattern": {}}
_PASSED_ON |= dict.fromkeys(("modules_to_save", "exclude_modules", "layers_to_transform", "target_parameters"))


def read_peft_folder(folder: Path, model: ModelConfig) -> tuple[AdapterConfig, ModelConfig]:
    file = folder / ADAPTER_CONFIG
    try:
        stored = json.loads(file.read_bytes())
        if (kind := stored["peft_type"]) != "LORA":
            raise UserError(f"{folder} has an adapter of type {kind}, not LoRA. Merge it by PEFT, and name the result.")
        shape = {"r": stored["r"], "alpha": stored["lora_alpha"], "dropout": stored.get("lora_dropout", 0.0)}
        shape |= {"name": "dora" if stored.get("use_dora") else "lora", "target_modules": stored["target_modules"]}
        shape |= {key: stored[key] for key, usual in _PASSED_ON.items() if stored.get(key) not in (usual, None)}
        named, adapter = stored["base_model_name_or_path"] or "", AdapterConfig.model_validate(shape)
        base = next((path for path in (Path(named), folder.parent / named) if named and path.is_dir()), None)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} cannot be read ({first_line(error)}). Save the adapter again with PEFT.") from None
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{folder} has no {ADAPTER_WEIGHTS}. Save the adapter again with a PEFT of today.")
    if not (base or looks_like_hub_id(named)):
        raise UserError(
            f"the adapter in {folder} belongs to {named or 'a model that it does not name'}, which is not here. "
            f"Set base_model_name_or_path in {file} to that model's folder or hub id."
        )
    return adapter, model.model_copy(update={"name": str(base or named), "revision": stored.get("revision")})
