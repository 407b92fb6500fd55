"""Writes the model in training and its tokenizer, in the same files under every layout."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from recipes.compat.stored_weights import StoredWeights
from recipes.core.run import Run
from recipes.core.trainer import RankState
from recipes.images.vision import copy_processor
from recipes.models.hub import cache_only, folder_of_model, weight_files
from recipes.models.peft_folder import hide_local_base
from recipes.models.towers import towers_of
from recipes.run_folder.folder import CARD
from recipes.training import sharded


def write_model(rank: RankState, folder: Path, *, is_checkpoint: bool = False) -> None:
    """Write the model, or only its adapter, into a folder. All ranks call this together."""
    run = rank.run
    model = rank.model
    weights = None
    if rank.shards:
        weights = sharded.whole_weights(model, rank.shards, keep=rank.writes)
    if not rank.writes:
        return

    is_final_whole_model = not is_checkpoint and not isinstance(model, PeftModel)
    if is_final_whole_model:
        weights = (weights or model.state_dict()) | _weights_never_loaded(run, model)
    with cache_only():  # PEFT would ask the hub about the base model at every save
        # Some families' weights are renamed for the hub. A checkpoint must have the names that resuming looks
        # for, or those weights would silently stay as they were in the base model.
        model.save_pretrained(
            folder, state_dict=weights, save_original_format=not is_checkpoint, **_peft_arguments(run, model)
        )
        run.data.tokenizer.save_pretrained(folder)
    if isinstance(model, PeftModel):
        hide_local_base(folder, run.config.model.public_name)

    if run.data.vision:
        run.data.vision.save(folder)
    elif is_final_whole_model and towers_of(model):
        copy_processor(run.model, folder)
    if not (folder / "generation_config.json").exists():  # PEFT saves none, and it names the stop token
        model.generation_config.to_json_file(folder / "generation_config.json")
    (folder / CARD).unlink(missing_ok=True)  # PEFT's, which is a blank form


def _peft_arguments(run: Run, model: torch.nn.Module) -> dict[str, Any]:
    """Return the arguments of `save_pretrained` that keep PEFT from saving frozen weights."""
    if not isinstance(model, PeftModel):
        return {}
    # "ref" is a frozen copy of the adapter that the run began with.
    arguments: dict[str, Any] = {"selected_adapters": [name for name in model.peft_config if name != "ref"]}
    if run.data.added_token_ids or run.model.resized_to:
        arguments["save_embedding_layers"] = False  # PEFT saves embeddings that have grown, even frozen ones
    return arguments


def _weights_never_loaded(run: Run, model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors in the base model's files that training never held, and that a whole model must keep.

    They are the other towers of a model for images or sound, and the tensors that transformers does not load.
    """
    if run.model.keeps_towers:
        return {}
    stored = StoredWeights(weight_files(folder_of_model(run.model)), model)
    return {name: read(torch.float32) for name, read in stored.unused.items()}
