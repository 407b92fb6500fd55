"""Where a finished run's model is loaded, and in which precision."""

from __future__ import annotations

import dataclasses
from contextlib import suppress

from recipes.core.config import Config, Precision
from recipes.core.errors import UserError
from recipes.core.run import Choice, Placement
from recipes.models.storage import Storage
from recipes.planning.machine import Machine
from recipes.planning.precision import choose_precision

_HEADROOM = 1.3  # for activations, logits and the cache of keys and values
_SIDE = 4096  # of a usual weight


def in_the_runs_precision(
    config: Config, machine: Machine, placement: Placement, trained_in: Precision, model_type: str
) -> Choice[Precision]:
    """Where a GPU has it, and no other is asked for."""
    if config.precision == "auto" and placement.kind == "cuda":
        same = config.model_copy(update={"precision": trained_in.replace("fp8", "bf16")})
        with suppress(UserError):
            return Choice(choose_precision(same, machine, placement).value, "as it was trained")
    return choose_precision(config, machine, placement, model_type=model_type)


def on_one_gpu_if_it_fits(
    machine: Machine, placement: Placement, storage: Storage, parameters: int, quantizable: int
) -> Placement:
    each = 4 if storage.precision == "fp32" else 2
    quantized = sum(storage.quantizer.stored_bytes(_SIDE, _SIDE, each, storage.double_quant)) / _SIDE**2
    first = next(gpu for gpu in machine.gpus if gpu.uuid == placement.gpus[0])
    if _HEADROOM * ((parameters - quantizable) * each + quantizable * quantized) > first.total_bytes - first.used_bytes:
        return placement
    return dataclasses.replace(placement, gpus=(first.uuid,))
