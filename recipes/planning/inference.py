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
from recipes.planning.batching import MOST_REPLIES_ON_A_GPU, BatchLimit, MemoryBudget, generation_bytes
from recipes.planning.machine import Machine
from recipes.planning.precision import choose_precision

_HEADROOM = 1.3  # times the weights, for activations, logits and the cache of keys and values
_TYPICAL_MATRIX_SIDE = 4096
_TOKENS_PER_PROMPT_ON_A_CPU = 48
_PROMPTS_WORTH_A_GPU = 512  # fewer are answered in about the time that a further process takes to start


@dataclass(frozen=True)
class Devices:
    """Where a model is loaded, and where copies of it may answer side by side."""

    machine: Machine
    placement: Placement  # of this process's model, whose layers are spread if it has several GPUs
    replicas: tuple[Placement, ...] = ()  # one for each copy that a further process could load
    are_chosen_by_user: bool = False  # with `devices=`

    def replicas_for(self, prompts: int) -> tuple[Placement, ...]:
        """Return the replicas worth starting for so many prompts. If there are none, this process answers alone."""
        prompts_per_replica = 1 if self.are_chosen_by_user else _PROMPTS_WORTH_A_GPU
        worth_starting = self.replicas[: prompts // prompts_per_replica]
        if len(worth_starting) < 2:
            return ()
        return worth_starting


@dataclass(frozen=True)
class ModelSize:
    """The bytes of a model's weights, and the transformers config of its language model."""

    weight_bytes: float
    text_config: Any

    @classmethod
    def of(cls, source: BaseModel, storage: Storage, *, trusted: bool) -> ModelSize:
        """Measure a model as it would be stored, without loading its weights."""
        model = empty_model(model_config(source, trusted), trusted)
        quantizable = sum(layer.weight.numel() for _, layer in quantizable_layers(model))
        return cls(weight_bytes(storage, model.num_parameters(), quantizable), model.config.get_text_config())


def choose_inference_precision(
    config: Config, machine: Machine, placement: Placement, trained_in: Precision, model_type: str
) -> Choice[Precision]:
    """Return the precision that the run was trained in, if the model goes on a GPU that has that precision.

    Otherwise, or if the user has asked for a precision, choose as for a new run.
    """
    if config.precision == "auto" and placement.kind == "cuda":
        as_trained = config.model_copy(update={"precision": trained_in.replace("fp8", "bf16")})
        with suppress(UserError):
            return Choice(choose_precision(as_trained, machine, placement).value, "as it was trained")
    return choose_precision(config, machine, placement, model_type=model_type)


def weight_bytes(storage: Storage, parameters: int, quantizable: int) -> float:
    """Return the bytes of a model with so many `parameters`, of which `quantizable` can be quantized."""
    itemsize = dtype_of(storage.precision).itemsize
    side = _TYPICAL_MATRIX_SIDE
    values, scales = storage.quantizer.stored_bytes(side, side, itemsize, storage.double_quant)
    bytes_per_quantized = (values + scales) / side**2
    return (parameters - quantizable) * itemsize + quantizable * bytes_per_quantized


def choose_devices(
    config: Config, machine: Machine, placement: Placement, weights: float, *, may_replicate: bool
) -> Devices:
    """Put a whole model of `weights` bytes on each device that can hold one, or else spread it over all the GPUs.

    A command that answers one prompt at a time passes `may_replicate=False`. If its user names several GPUs, the model
    is taken to need them all.
    """
    are_chosen_by_user = config.devices != "auto"
    if config.parallel.name == "split" or (are_chosen_by_user and not may_replicate):
        return Devices(machine, placement)

    if placement.kind != "cuda":
        one_process = dataclasses.replace(placement, world_size=1)
        return Devices(machine, one_process, (one_process,) * placement.world_size, are_chosen_by_user)

    free_bytes = {gpu.uuid: gpu.total_bytes - gpu.used_bytes for gpu in machine.gpus}
    large_enough = [uuid for uuid in placement.gpus if _HEADROOM * weights <= free_bytes[uuid]]
    if placement.gpus[0] not in large_enough:
        return Devices(machine, placement)

    replicas = tuple(dataclasses.replace(placement, world_size=1, gpus=(uuid,)) for uuid in large_enough)
    if not may_replicate:
        return Devices(machine, replicas[0])
    return Devices(machine, replicas[0], replicas, are_chosen_by_user)


def has_room_for_two(devices: Devices, weights: float, free_host_bytes: int) -> bool:
    """Return whether two copies of a model of `weights` bytes would leave half of the devices' free memory."""
    free_bytes = free_host_bytes
    if devices.placement.gpus:
        gpus = [gpu for gpu in devices.machine.gpus if gpu.uuid in devices.placement.gpus]
        free_bytes = sum(gpu.total_bytes - gpu.used_bytes for gpu in gpus)
    return 2 * weights <= free_bytes / 2


def limit_on_gpu(devices: Devices, storage: Storage, size: ModelSize, asked: int | None, otherwise: int) -> BatchLimit:
    """Return a limit of as many prompts as the GPUs hold beside the weights, and of no more than are `asked` for.

    `otherwise` is the default number of prompts for GPUs whose memory is unknown.
    """
    memory = sum(gpu.total_bytes for gpu in devices.machine.gpus if gpu.uuid in devices.placement.gpus)
    if not memory:  # a GPU that shares the host's memory reports none
        return BatchLimit(asked or otherwise)

    itemsize = dtype_of(storage.precision).itemsize
    budget = MemoryBudget.of(generation_bytes(memory - size.weight_bytes), size.text_config, itemsize)
    return BatchLimit(asked or MOST_REPLIES_ON_A_GPU, budget)


def limit_in_host_memory(free_bytes: int, storage: Storage, size: ModelSize, prompts: int) -> BatchLimit:
    """Return a limit of so many prompts, and of no more than the host's free memory holds beside the weights."""
    spare = generation_bytes(free_bytes - size.weight_bytes)
    return BatchLimit(prompts, MemoryBudget.of(spare, size.text_config, dtype_of(storage.precision).itemsize))


def limit_without_gpu(placement: Placement, prompts: int) -> BatchLimit:
    """Return a limit of so many prompts. On a CPU it allows few tokens, since more would only cost memory."""
    if placement.kind == "cpu":
        return BatchLimit(prompts, tokens_per_prompt=_TOKENS_PER_PROMPT_ON_A_CPU)
    return BatchLimit(prompts)
