"""`speed=auto`: the same steps, computed with less work. The parts are in `plugins.fast`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from plugins.fast.parts import Part
from recipes.compat.library_fields import library_fields
from recipes.core.config import Config
from recipes.core.plugin import Plugin
from recipes.core.run import Run

if TYPE_CHECKING:
    from transformers import Trainer


class SpeedPlugin(Plugin):
    def check(self, config: Config) -> Iterator[str]:
        if config.precision != "fp8":
            return
        clashes = {
            "speed=off": config.speed == "off",
            f"adapter={config.adapter.name}": config.adapter.name != "lora",
        }
        for setting in (setting for setting, is_set in clashes.items() if is_set):
            yield f"precision=fp8 is for the frozen matmuls of the fused LoRA layer, so not for {setting}. Use bf16."

    def trainer_arguments(self, run: Run) -> dict[str, Any]:
        if run.config.speed == "off":
            return {}
        # The positions of a row with images are found while it is still padded.
        arguments: dict[str, Any] = {"padding_free": True} if run.recipe.rows.can_pack and not run.data.vision else {}
        if "pad_to_multiple_of" not in run.config.trainer_settings:
            arguments["pad_to_multiple_of"] = None  # TRL would round every micro-batch up to 128 tokens
        known = library_fields(run.recipe.config_class)
        arguments = {name: value for name, value in arguments.items() if name in known}
        return arguments | ({"activation_checkpointing": False} if _chooses_checkpoints(run) else {})

    def attach(self, trainer: Trainer, run: Run) -> None:
        import torch

        from plugins.fast.path import FastPath

        if getattr(trainer.args, "pad_to_multiple_of", None) is None:
            # cuDNN's attention plans anew for every length that it meets, which is why TRL rounds lengths up.
            torch.backends.cuda.enable_cudnn_sdp(False)
        parts = self._parts(run)
        unwanted = {part: reason for part, reason in _unwanted(run).items() if part not in parts}
        trainer.fast_path = path = FastPath(trainer, run, parts, unwanted)
        if parts:
            trainer.when_ready.append(lambda: path.start(chooses_checkpoints=_chooses_checkpoints(run)))

    def _parts(self, run: Run) -> list[Part]:
        if run.config.speed == "off":  # packed rows are padding-free already, and must still be checked for leaks
            return [Part.PADDING_FREE] if "seq_lengths" in run.data.train.column_names else []
        return [part for part in Part if part not in _unwanted(run)]


def _unwanted(run: Run) -> dict[Part, str]:
    """The parts that the run's settings or devices leave out, which is no news to the user."""
    if run.config.speed == "off":
        return dict.fromkeys(Part, "speed=off")
    of_cuda = () if run.plan.placement.kind == "cuda" else (Part.FLASH, Part.RECURRENT, Part.KERNELS)
    reasons = dict.fromkeys(of_cuda, "it needs a CUDA GPU")
    if not run.config.adapter.enabled:
        reasons[Part.LORA] = "the run has no adapter"
    if run.plan.precision.value != "fp8":
        reasons[Part.FP8] = "it needs precision=fp8"
    return reasons


def _chooses_checkpoints(run: Run) -> bool:
    """Under ZeRO-3 a checkpointed layer gathers weights, so all ranks would have to agree."""
    return run.config.chooses_checkpoints and not run.plan.layout.gathers_on_call
