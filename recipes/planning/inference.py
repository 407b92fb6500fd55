"""Where a finished run's model is loaded, in which precision, and how many prompts it answers at once."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from recipes.compat.models import quantizable_layers
from recipes.core.config import Config, Precision
from recipes.core.errors import UserError
from recipes.core.run import BaseModel, Choice, Placement
from recipes.models.loading import empty_model, model_config
from recipes.models.storage import Storage, dtype_of
from recipes.planning.batching import MOST_ON_A_GPU, BatchLimit, GpuBudget, generation_bytes
from recipes.planning.machine import Machine
from recipes.planning.precision import choose_precision

_HEADROOM = 1.3  # for activations, logits and the cache of keys and values
_SIDE = 4096  # of a usual weight
_TOKENS_A_PROMPT_ON_A_CPU = 48
_PROMPTS_WORTH_A_GPU = 512  # fewer are answered in about the time that a further process takes to start


@dataclass(frozen=True)
class Devices:
    """Where a model is loaded, and where copies of it may answer side by side."""

    machine: Machine
    placement: Placement  # of this process's model, whose layers are spread if it has several GPUs
    replicas: tuple[Placement, ...] = ()
    are_asked_for: bool = False

    def replicas_for(self, prompts: int) -> tuple[Placement, ...]:
        """Those that are worth starting. If there are none, this process answers by itself."""
        least_for_each = 1 if self.are_asked_for else _PROMPTS_WORTH_A_GPU
        busy = self.replicas[: prompts // least_for_each]
        return busy if len(busy) > 1 else ()


@dataclass(frozen=True)
class ModelSize:
    weight_bytes: float
    text_config: Any

    @classmethod
    def of(cls, source: BaseModel, storage: Storage, *, trusted: bool) -> ModelSize:
        """Measure a model as it would be stored, without loading its weights."""
        shape = empty_model(model_config(source, trusted), trusted)
        quantizable = sum(layer.weight.numel() for _, layer in quantizable_layers(shape))
        return cls(weight_bytes(storage, shape.num_parameters(), quantizable), shape.config.get_text_config())


def in_the_runs_precision(
    config: Config, machine: Machine, placement: Placement, trained_in: Precision, model_type: str
) -> Choice[Precision]:
    """Where a GPU has it, and no other is asked for."""
    if config.precision == "auto" and placement.kind == "cuda":
        same = config.model_copy(update={"precision": trained_in.replace("fp8", "bf16")})
        with suppress(UserError):
            return Choice(choose_precision(same, machine, placement).value, "as it was trained")
    return choose_precision(config, machine, placement, model_type=model_type)


def weight_bytes(storage: Storage, parameters: int, quantizable: int) -> float:
    """What a model with so many parameters holds, of which so many can be quantized."""
    each = dtype_of(storage.precision).itemsize
    quantized = sum(storage.quantizer.stored_bytes(_SIDE, _SIDE, each, storage.double_quant)) / _SIDE**2
    return (parameters - quantizable) * each + quantizable * quantized


def choose_devices(
    config: Config, machine: Machine, placement: Placement, weights: float, *, may_replicate: bool
) -> Devices:
    """Put a whole model on each device that can hold one, and otherwise spread its layers over all the GPUs.

    A command that has one prompt at a time may not replicate. It takes several GPUs to mean that the model needs them.
    """
    are_asked_for = config.devices != "auto"
    if config.parallel.name == "split" or (are_asked_for and not may_replicate):
        return Devices(machine, placement)
    if placement.kind != "cuda":
        alone = dataclasses.replace(placement, world_size=1)
        return Devices(machine, alone, (alone,) * placement.world_size, are_asked_for)
    free = {gpu.uuid: gpu.total_bytes - gpu.used_bytes for gpu in machine.gpus}
    roomy = [uuid for uuid in placement.gpus if _HEADROOM * weights <= free[uuid]]
    if placement.gpus[0] not in roomy:
        return Devices(machine, placement)
    each = tuple(dataclasses.replace(placement, world_size=1, gpus=(uuid,)) for uuid in roomy)
    if not may_replicate:
        return Devices(machine, each[0])
    return Devices(machine, each[0], each, are_asked_for)


def limit_on_gpu(devices: Devices, storage: Storage, size: ModelSize, asked: int | None, otherwise: int) -> BatchLimit:
    """As many prompts as the GPUs hold beside the weights, and no more than are `asked` for."""
    memory = sum(gpu.total_bytes for gpu in devices.machine.gpus if gpu.uuid in devices.placement.gpus)
    if not memory:  # which a GPU that shares the host's does not report
        return BatchLimit(asked or otherwise)
    itemsize = dtype_of(storage.precision).itemsize
    budget = GpuBudget.of(generation_bytes(memory - size.weight_bytes), size.text_config, itemsize)
    return BatchLimit(asked or MOST_ON_A_GPU, budget)


def limit_without_gpu(placement: Placement, prompts: int) -> BatchLimit:
    """On a CPU, a batch with more tokens would only cost memory."""
    if placement.kind == "cpu":
        return BatchLimit(prompts, tokens_a_prompt=_TOKENS_A_PROMPT_ON_A_CPU)
    return BatchLimit(prompts)
