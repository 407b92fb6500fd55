"""The precision that a run computes in, with its reason."""

from __future__ import annotations

from recipes.core.config import Config, Precision
from recipes.core.errors import UserError
from recipes.core.run import Choice, Placement
from recipes.distributed.launcher import Launcher
from recipes.planning.machine import Machine

AMPERE = (8, 0)
ADA = (8, 9)
# Their trained weights do this, so no config shows it.
_OVERFLOW_FP16 = {"gemma3": "Gemma 3", "gemma4": "Gemma 4", "qwen3_5": "Qwen3.5"}
_WHY_FP32 = {
    False: "16 bits are slow without a CUDA GPU",
    True: "the default on a CPU; this one has native bf16, so precision=bf16 is faster",
}


def choose_precision(
    config: Config, machine: Machine, placement: Placement, launcher: Launcher | None = None, model_type: str = ""
) -> Choice[Precision]:
    gpus = [gpu for gpu in machine.gpus if gpu.uuid in placement.gpus]
    old = [gpu.name for gpu in gpus if gpu.capability < AMPERE]
    asked = _asked_precision(config, launcher)
    overflowing = overflows_fp16(model_type)
    if asked is None:
        if placement.kind != "cuda":
            return Choice("fp32", _WHY_FP32[placement.kind == "cpu" and machine.cpu.has_bf16])
        if old and overflowing:
            return Choice("fp32", f"{old[0]} has no bf16, and {overflowing} overflows fp16; fp32 is much slower")
        return Choice("fp16", f"{old[0]} has no bf16") if old else Choice("bf16", "the GPU has it")
    if asked.value == "bf16" and old:
        raise UserError(f"precision=bf16 needs an Ampere GPU or newer, and {old[0]} is older. Use precision=fp16.")
    if asked.value in ("fp16", "fp8") and placement.kind == "cpu" and config.force:
        return Choice(asked.value, "emulated: it rounds as a GPU does, and is no faster than fp32")
    if asked.value == "fp8" and min((gpu.capability for gpu in gpus), default=()) < ADA:
        raise UserError("precision=fp8 needs an Ada or Hopper GPU or newer, such as an L4 or H100. Use precision=auto.")
    if asked.value == "fp16" and placement.kind == "cpu":
        raise UserError("precision=fp16 needs a GPU. On a CPU, use precision=fp32.")
    if asked.value == "fp16" and overflowing:
        return Choice("fp16", f"{asked.reason}, though {overflowing} is known to overflow it; precision=auto is safe")
    return asked


def overflows_fp16(model_type: str) -> str | None:
    """The name of the model's family, if its activations are known to."""
    return next((name for start, name in _OVERFLOW_FP16.items() if model_type.startswith(start)), None)


def _asked_precision(config: Config, launcher: Launcher | None) -> Choice[Precision] | None:
    launched = launcher.precision if launcher else None
    if config.precision != "auto":
        if launched not in (None, config.precision):
            raise UserError(f"accelerate asks for {launched}, but precision={config.precision}. Leave one of them out.")
        return Choice(config.precision, "as asked")
    if launched is None:
        return None
    if launched not in ("bf16", "fp16"):
        raise UserError(f"accelerate asks for mixed_precision {launched}. Use bf16, fp16 or no.")
    return Choice("bf16" if launched == "bf16" else "fp16", "accelerate asks for it")
