"""How the trainer writes and reads weights and checkpoints, in every layout."""

from __future__ import annotations

import shutil
import time
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from recipes.compat.trainer import HookedTrainer
from recipes.core.errors import RunError
from recipes.core.layout import Lockstep, Shards
from recipes.core.run import Run
from recipes.distributed.group import from_all_ranks
from recipes.images.vision import copy_processor
from recipes.models.hub import cache_only
from recipes.models.peft_folder import hide_local_base
from recipes.models.towers import towers_of
from recipes.run_folder.durable import PARTIAL, look_again
from recipes.run_folder.folder import CARD, OPTIMIZER
from recipes.training import sharded
from recipes.training.checkpoints import checkpoint_at, damage_of, remove_old, seal
from recipes.training.untrained import left_in_the_files

_SCHEDULER = "scheduler.pt"


class SavingTrainer(HookedTrainer):
    """Under FSDP, checkpoints have the files that they have on one device. DeepSpeed adds and reads its own."""

    _run: Run
    shards: Shards | None = None
    lockstep: Lockstep | None = None
    is_continued = False
    seconds_to_save = 0.0  # of the last checkpoint

    @property
    def run(self) -> Run:
        return self._run

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self.write_model(Path(output_dir or self.args.output_dir), is_checkpoint=_internal_call)

    def write_model(self, folder: Path, *, is_checkpoint: bool = False) -> None:
        """All ranks call it together."""
        weights = self.shards and sharded.whole_weights(self.model, self.shards, keep=self.args.should_save)
        if self.args.should_save:
            if not (is_checkpoint or isinstance(self.model, PeftModel)):
                weights = (weights or self.model.state_dict()) | left_in_the_files(self._run, self.model)
            with cache_only():  # PEFT would ask the hub about the base model at every save
                # Some families' weights are renamed for the hub. A checkpoint must have the names that resuming looks
                # for, or those weights would silently stay as they were in the base model.
                self.model.save_pretrained(
                    folder, state_dict=weights, save_original_format=not is_checkpoint, **self._peft_save_arguments()
                )
                self.processing_class.save_pretrained(folder)
            if isinstance(self.model, PeftModel):
                hide_local_base(folder, self._run.config.model.public_name)
            if self._run.data.vision:
                self._run.data.vision.save(folder)
            elif not (is_checkpoint or isinstance(self.model, PeftModel)) and towers_of(self.model):
                copy_processor(self._run.model, folder)
            if not (folder / "generation_config.json").exists():  # PEFT saves none, and it names the stop token
                self.model.generation_config.to_json_file(folder / "generation_config.json")
            (folder / CARD).unlink(missing_ok=True)  # PEFT's, which is a blank form

    def _peft_save_arguments(self) -> dict[str, Any]:
        """Arguments that keep PEFT from saving frozen weights."""
        if not isinstance(self.model, PeftModel):
            return {}
        # The reference of DPO, KTO or GRPO is a frozen copy of the adapter that the run began with.
        arguments: dict[str, Any] = {"selected_adapters": [name for name in self.model.peft_config if name != "ref"]}
        if self._run.data.added_token_ids or self._run.model.resized_to:
            arguments["save_embedding_layers"] = False  # PEFT saves embeddings that have grown, even frozen ones
        return arguments

    def create_model_card(self, *arguments: Any, **options: Any) -> None:
        """TRL would write one at every checkpoint. A run's own comes at its end."""

    def save_checkpoint(self) -> None:
        """The trainer writes under another name, and would remove old checkpoints before the new one is safe."""
        began, args, step = time.monotonic(), self.args, self.state.global_step
        real, staging = (args.output_dir, args.save_total_limit), Path(args.output_dir, PARTIAL)
        partial = staging / checkpoint_at(self._run, step).name
        if args.should_save:
            shutil.rmtree(staging, ignore_errors=True)
            partial.mkdir(parents=True)
        from_all_ranks(None)
        look_again(partial)
        args.output_dir, args.save_total_limit = str(staging), None
        try:
            super().save_checkpoint()
            from_all_ranks(None)
            if args.should_save:
                self._save_own_state(partial)
                seal(self._run, partial, checkpoint_at(self._run, step))
        finally:
            args.output_dir, args.save_total_limit = real
            if args.should_save:
                shutil.rmtree(staging, ignore_errors=True)
        from_all_ranks(None)
        self.find_best_checkpoint()
        if args.should_save:
            remove_old(self._run, step, args.save_total_limit, self.state.best_global_step)
        self.seconds_to_save = time.monotonic() - began

    def save_between_steps(self) -> None:
        """A checkpoint of the last whole step, for a run that cannot take the next one. All ranks call it together."""
        if not all(from_all_ranks(look_again(checkpoint_at(self._run, self.state.global_step)))):
            self.log_and_save()

    def find_best_checkpoint(self) -> None:
        """By its step, since the path in the trainer's state is of where it was written."""
        best = checkpoint_at(self._run, self.state.best_global_step or 0)
        is_needed = self.args.load_best_model_at_end and self.state.best_global_step  # so its loss does not pass unseen
        self.state.best_model_checkpoint = str(best) if look_again(best) or is_needed else None

    def _save_own_state(self, checkpoint: Path) -> None:
        """For a recipe that has more to keep."""

    def load_weights(self, checkpoint: str) -> None:
        if not (shards := self._own_shards):
            return super().load_weights(checkpoint)
        return sharded.load_weights(self.model, shards, Path(checkpoint))

    def load_best_weights(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        self._check_whole(best)
        if not (shards := self._own_shards):
            return super().load_best_weights()
        return sharded.load_weights(self.model, shards, best)

    def load_kept_weights(self, folder: Path) -> None:
        """From a folder that `write_model` wrote as a checkpoint, in any layout. No step may follow."""
        self._check_whole(folder)
        look_again(folder)
        sharded.load_weights(self.model, self.shards or sharded.Unsharded(), folder)

    def _check_whole(self, best: Path) -> None:
        if damage := next(filter(None, from_all_ranks(self.args.should_save and damage_of(best, OPTIMIZER))), None):
            raise RunError(f"the best model, in {best}, is lost, since {damage}. Restore it, or add fresh=true.")

    def save_optimizer(self, checkpoint: str) -> None:
        if not (shards := self._own_shards):
            super().save_optimizer(checkpoint)
            return
        state = sharded.whole_optimizer_state(self.optimizer, shards, keep=self.args.should_save)
        if self.args.should_save:
            torch.save(state, Path(checkpoint, OPTIMIZER))
            torch.save(self.lr_scheduler.state_dict(), Path(checkpoint, _SCHEDULER))

    def load_optimizer(self, checkpoint: str) -> None:
        if not (shards := self._own_shards):
            super().load_optimizer(checkpoint)
            return
        if not Path(checkpoint, OPTIMIZER).exists():  # a finished run's last checkpoint, after which no step comes
            return
        sharded.load_optimizer_state(self.optimizer, shards, Path(checkpoint, OPTIMIZER))
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, _SCHEDULER), weights_only=True))

    @property
    def _own_shards(self) -> Shards | None:
        """The shards, unless DeepSpeed sees to their checkpoints."""
        return None if self.is_deepspeed_enabled else self.shards
