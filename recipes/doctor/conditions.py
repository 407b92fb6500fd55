"""Plugins that bring about, in a tiny run, what only a large or long one meets by itself."""

from __future__ import annotations

from typing import Any

from recipes.core.errors import RunError
from recipes.core.plugin import Plugin
from recipes.core.run import Run
from recipes.core.trainer import PluginTrainer


class LowLossScale(Plugin):
    """Starts fp16 at a low loss scale. It usually finds its scale by skipping steps, and a trial has only two."""

    def attach(self, trainer: PluginTrainer, run: Run) -> None:
        import torch

        if trainer.accelerator.scaler:
            trainer.accelerator.scaler = torch.amp.GradScaler(trainer.args.device.type, init_scale=1024)


class LongRows(Plugin):
    """Has each MLP computed in tiles, as the plan would for rows that do not fit otherwise."""

    def trainer_arguments(self, run: Run) -> dict[str, Any]:
        object.__setattr__(run.plan, "tiles_mlp", True)  # no setting asks for tiles, and a plan is frozen
        return {}


class ShortOfMemory(Plugin):
    """Has all layers but the last checkpointed, with their inputs in host memory on a GPU."""

    def attach(self, trainer: PluginTrainer, run: Run) -> None:
        """Checkpoint as many layers as can be, and raise `RunError` unless the first then runs twice per pass."""
        from transformers import TrainerCallback

        calls: list[bool] = []  # of the first layer's attention and the last one's: whether it was the first's
        first, *_, last = (module for name, module in trainer.model.named_modules() if name.endswith(".self_attn"))

        def note_call(attention: Any, _: Any) -> None:
            if attention.training:  # held-out rows are computed only once
                calls.append(attention is first)

        class Watching(TrainerCallback):
            def on_train_begin(self, *_: Any, **__: Any) -> None:
                while any(save() for save in trainer.when_short_of_memory):
                    pass
                for attention in (first, last):
                    attention.register_forward_pre_hook(note_call)

            def on_train_end(self, *_: Any, **__: Any) -> None:
                if calls.count(True) != 2 * calls.count(False):
                    raise RunError("activation checkpointing did not begin when memory was short")

        trainer.add_callback(Watching())
