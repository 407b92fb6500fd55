"""Chooses the precision that a run computes in."""

from __future__ import annotations

from recipes.core.config import Config, Precision
from recipes.core.errors import UserError
from recipes.core.run import Choice, Placement
from recipes.distributed.launcher import Launcher
from recipes.planning.machine import Gpu, Machine

# The compute capabilities of the first GPUs with bf16, and with FP8.
AMPERE = (8, 0)
ADA = (8, 9)
# By the start of their model type. The overflow comes from their trained weights, so no config shows it.
_FAMILIES_THAT_OVERFLOW_FP16 = {"gemma3": "Gemma 3", "gemma4": "Gemma 4", "qwen3_5": "Qwen3.5"}


def choose_precision(
    config: Config, machine: Machine, placement: Placement, launcher: Launcher | None = None, model_type: str = ""
) -> Choice[Precision]:
    """Return the precision that was asked for, or else the best for the devices and the model.

    Raise a UserError if the devices lack the precision that was asked for.
    """
    gpus = [gpu for gpu in machine.gpus if gpu.uuid in placement.gpus]
    gpu_without_bf16 = next((gpu for gpu in gpus if gpu.capability < AMPERE), None)
    overflowing_family = family_that_overflows_fp16(model_type)

    asked = _asked_precision(config, launcher)
    if asked is None:
        return _default_precision(machine, placement, gpu_without_bf16, overflowing_family)

    if asked.value == "bf16" and gpu_without_bf16:
        raise UserError(
            f"precision=bf16 needs an Ampere GPU or newer, and {gpu_without_bf16.name} is older. Use precision=fp16."
        )
    if asked.value in ("fp16", "fp8") and placement.kind == "cpu" and config.force:
        return Choice(asked.value, "emulated: it rounds as a GPU does, and is no faster than fp32")
    has_fp8 = bool(gpus) and all(gpu.capability >= ADA for gpu in gpus)
    if asked.value == "fp8" and not has_fp8:
        raise UserError("precision=fp8 needs an Ada or Hopper GPU or newer, such as an L4 or H100. Use precision=auto.")
    if asked.value == "fp16" and placement.kind == "cpu":
        raise UserError("precision=fp16 needs a GPU. On a CPU, use precision=fp32.")
    if asked.value == "fp16" and overflowing_family:
        reason = f"{asked.reason}, though {overflowing_family} is known to overflow it; precision=auto is safe"
        return Choice("fp16", reason)
    return asked


def family_that_overflows_fp16(model_type: str) -> str | None:
    """Return the name of the model's family if its activations are known to overflow fp16, and otherwise None."""
    for prefix, family in _FAMILIES_THAT_OVERFLOW_FP16.items():
        if model_type.startswith(prefix):
            return family
    return None


def _default_precision(
    machine: Machine, placement: Placement, gpu_without_bf16: Gpu | None, overflowing_family: str | None
) -> Choice[Precision]:
    """Return what `precision=auto` comes to: 16 bits on a CUDA GPU where that is safe, and otherwise fp32."""
    if placement.kind == "cpu" and machine.cpu.has_bf16:
        return Choice("fp32", "the default on a CPU; this one has native bf16, so precision=bf16 is faster")
    if placement.kind != "cuda":
        return Choice("fp32", "16 bits are slow without a CUDA GPU")
    if gpu_without_bf16 is None:
        return Choice("bf16", "the GPU has it")

    no_bf16 = f"{gpu_without_bf16.name} has no bf16"
    if overflowing_family:
        return Choice("fp32", f"{no_bf16}, and {overflowing_family} overflows fp16; fp32 is much slower")
    return Choice("fp16", no_bf16)


def _asked_precision(config: Config, launcher: Launcher | None) -> Choice[Precision] | None:
    """Return the precision that `precision=` or accelerate asks for, if any. They must not contradict each other."""
    of_accelerate = launcher.precision if launcher else None
    if config.precision != "auto":
        if of_accelerate not in (None, config.precision):
            raise UserError(
                f"accelerate asks for {of_accelerate}, but precision={config.precision}. Leave one of them out."
            )
        return Choice(config.precision, "as asked")

    if of_accelerate is None:
        return None
    if of_accelerate == "bf16":
        return Choice("bf16", "accelerate asks for it")
    if of_accelerate == "fp16":
        return Choice("fp16", "accelerate asks for it")
    raise UserError(f"accelerate asks for mixed_precision {of_accelerate}. Use bf16, fp16 or no.")
