"""Puts an adapter that a run or plain PEFT saved on its base model, for inference."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from peft import PeftModel

from recipes.models.adapters import checking_adapter_fits, loadable_adapter
from recipes.models.experts import adapting_packed_experts
from recipes.models.hub import cache_only
from recipes.run_folder.finished_run import adapter_config, reading_saved_files


def with_saved_adapter(model: Any, folder: Path | None) -> Any:
    """Return the model with the adapter that is saved in `folder`, or the model itself if `folder` is None."""
    if folder is None:
        return model

    adapter = loadable_adapter(folder, lambda: model.get_input_embeddings().weight)
    with reading_saved_files(folder), cache_only(), adapter as files, adapting_packed_experts(model):
        config = adapter_config(files)
        with checking_adapter_fits(folder):
            return PeftModel.from_pretrained(model, str(files), config=config, torch_device="cpu")
