"""Puts an adapter that a run or plain PEFT saved on its base model, for inference."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from peft import PeftModel

from recipes.models.adapters import loadable, loading_whole
from recipes.models.experts import taking_an_adapter
from recipes.models.hub import cache_only
from recipes.run_folder.finished_run import adapter_config, reading_result


def with_adapter(model: Any, folder: Path | None) -> Any:
    """Return the model with the adapter that is saved in `folder`, or the model itself if `folder` is None."""
    if folder is None:
        return model

    adapter = loadable(folder, lambda: model.get_input_embeddings().weight)
    with reading_result(folder), cache_only(), adapter as files, taking_an_adapter(model):
        config = adapter_config(files)
        with loading_whole(folder):
            return PeftModel.from_pretrained(model, str(files), config=config, torch_device="cpu")
