"""`speed=auto`: the same steps, computed with less work. The parts are in `plugins.fast`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from plugins.fast.parts import Part
from recipes.compat.library_fields import library_fields
from recipes.core.config import Config
from recipes.core.plugin import Plugin
from recipes.core.run import Run
from recipes.core.trainer import PluginTrainer

if TYPE_CHECKING:
    from plugins.fast.path import FastPath

_OF_CUDA = (Part.FLASH, Part.RECURRENT, Part.KERNELS)


class SpeedPlugin(Plugin):
    def check(self, config: Config) -> Iterator[str]:
        """Refuse `precision=fp8` without the fused LoRA layer, whose frozen matmuls are all that it is for."""
        if config.precision != "fp8":
            return
        clashes = []
        if config.speed == "off":
            clashes.append("speed=off")
        if config.adapter.name != "lora":
            clashes.append(f"adapter={config.adapter.name}")
        for setting in clashes:
            yield f"precision=fp8 is for the frozen matmuls of the fused LoRA layer, so not for {setting}. Use bf16."

    def trainer_arguments(self, run: Run) -> dict[str, Any]:
        """Have TRL add as little padding as it can, and leave activation checkpointing to the fast path."""
        if run.config.speed == "off":
            return {}
        known = library_fields(run.recipe.config_class)
        arguments: dict[str, Any] = {}
        # The positions of a row with images are found while it is still padded.
        if "padding_free" in known and run.recipe.rows.can_pack and not run.data.vision:
            arguments["padding_free"] = True
        if "pad_to_multiple_of" in known and "pad_to_multiple_of" not in run.config.trainer_settings:
            arguments["pad_to_multiple_of"] = None  # TRL would round every micro-batch up to 128 tokens
        if _chooses_checkpoints(run):
            arguments["activation_checkpointing"] = False
        return arguments

    def attach(self, trainer: PluginTrainer, run: Run) -> None:
        """Put the fast path's parts in place, to be checked and turned on once the model can run."""
        import torch

        from plugins.fast.path import FastPath

        if getattr(trainer.args, "pad_to_multiple_of", None) is None:
            # cuDNN's attention plans anew for every length that it meets, which is why TRL rounds lengths up.
            torch.backends.cuda.enable_cudnn_sdp(False)
        parts = self._parts(run)
        frozen_copies = []
        if trainer.frozen_copy is not None:
            frozen_copies.append(trainer.accelerator.unwrap_model(trainer.frozen_copy))

        path = FastPath(
            trainer.rank_state,
            wanted=parts,
            unwanted={part: reason for part, reason in _unwanted(run).items() if part not in parts},
            frozen_copies=frozen_copies,
            has_neftune=bool(trainer.args.neftune_noise_alpha),
        )
        trainer.fast_path = path
        if parts:
            trainer.when_ready.append(lambda: _start(path, trainer, run))

    def _parts(self, run: Run) -> list[Part]:
        """Return the parts to put in place."""
        if run.config.speed == "auto":
            return [part for part in Part if part not in _unwanted(run)]
        if run.data.is_packed:  # packed rows are padding-free already, and must still be checked for leaks
            return [Part.PADDING_FREE]
        return []


def _start(path: FastPath, trainer: PluginTrainer, run: Run) -> None:
    """Turn on the parts that pass their check, and fit the micro-batches and activation checkpointing to them."""
    from plugins.fast.memory_budget import keep_freed_memory
    from plugins.fast.walks import quicken_walks
    from recipes.compat.patching import pad_rows_again

    path.turn_on(trainer.rank_state)
    if run.config.speed == "off":
        return
    path.size_micro_batches(trainer.micro_batch_limit, needs_logits=trainer.loss_needs_logits)
    if Part.PADDING_FREE not in path.on:
        pad_rows_again(trainer.data_collator)
    if not run.plan.layout.uses_deepspeed:  # whose engine has walks of its own
        quicken_walks(trainer.model_wrapped)
    if run.plan.placement.kind == "cpu":
        keep_freed_memory()

    if _chooses_checkpoints(run):
        checkpointing = path.checkpoint_layers(trainer.rank_state)
        if checkpointing is not None:
            trainer.when_short_of_memory.append(checkpointing.halve_budget)
    path.show()


def _unwanted(run: Run) -> dict[Part, str]:
    """Return the parts that the run's settings or devices leave out, each with the reason. They are not printed."""
    if run.config.speed == "off":
        return dict.fromkeys(Part, "speed=off")
    reasons = {}
    if run.plan.placement.kind != "cuda":
        reasons.update(dict.fromkeys(_OF_CUDA, "it needs a CUDA GPU"))
    if not run.config.adapter.enabled:
        reasons[Part.LORA] = "the run has no adapter"
    if run.plan.precision.value != "fp8":
        reasons[Part.FP8] = "it needs precision=fp8"
    return reasons


def _chooses_checkpoints(run: Run) -> bool:
    """Return whether the fast path chooses which layers' activations are checkpointed.

    It does not under ZeRO-3, where a checkpointed layer gathers weights, so that all ranks would have to agree.
    """
    return run.config.chooses_checkpoints and not run.plan.layout.gathers_on_call
