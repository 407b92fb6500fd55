"""How the trainer writes and reads weights and checkpoints, in every layout."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from recipes.core.hub import cache_only
from recipes.core.shards import Shards
from recipes.training import sharded

_OPTIMIZER, _SCHEDULER = "optimizer.pt", "scheduler.pt"


class SavingTrainer(Trainer):
    """Under FSDP, checkpoints have the files that they have on one device. DeepSpeed adds and reads its own."""

    shards: Shards | None = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        weights = self.shards and sharded.whole_weights(self.model, self.shards, keep=self.args.should_save)
        if self.args.should_save:
            # Once the embeddings have grown, PEFT would save them whole beside the added tokens' rows.
            rows_only = {"save_embedding_layers": False} if _trains_tokens(self.model) else {}
            with cache_only():  # PEFT would ask the hub about the base model at every save
                # Some families' weights are renamed for the hub. A checkpoint must have the names that resuming looks
                # for, or those weights would silently stay as they were in the base model.
                self.model.save_pretrained(
                    folder, state_dict=weights, save_original_format=not _internal_call, **rows_only
                )
                self.processing_class.save_pretrained(folder)
            shutil.rmtree(folder / "ref", ignore_errors=True)  # DPO's frozen copy of the adapter that it began with
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(revision=self.args.hub_revision)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not (shards := self._own_shards):
            return super()._load_from_checkpoint(resume_from_checkpoint, model)
        return sharded.load_weights(self.model, shards, Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        if not (shards := self._own_shards):
            return super()._load_best_model()
        return sharded.load_weights(self.model, shards, Path(self.state.best_model_checkpoint))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not (shards := self._own_shards):
            super()._save_optimizer_and_scheduler(output_dir)
            return
        state = sharded.whole_optimizer_state(self.optimizer, shards, keep=self.args.should_save)
        if self.args.should_save:
            torch.save(state, Path(output_dir, _OPTIMIZER))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        if not (shards := self._own_shards):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        sharded.load_optimizer_state(self.optimizer, shards, Path(checkpoint, _OPTIMIZER))
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, _SCHEDULER), weights_only=True))

    @property
    def _own_shards(self) -> Shards | None:
        """The shards, unless DeepSpeed sees to their checkpoints."""
        return None if self.is_deepspeed_enabled else self.shards


def _trains_tokens(model: torch.nn.Module) -> bool:
    return any("trainable_tokens_delta" in name for name, _ in model.named_parameters())
