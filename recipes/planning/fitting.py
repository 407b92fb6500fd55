"""The largest micro-batch that fits a device's memory. The result is the same with any."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from recipes.core.config import Config
from recipes.core.run import Memory, MicroBatchLimit, Placement, Plan
from recipes.planning.workload import Workload
from recipes.system.memory import free_host_bytes

if TYPE_CHECKING:
    from recipes.planning.memory import MemoryModel

_MOST_TOKENS = {"cpu": 512, "mps": 1024, "cuda": 8192}  # more are hardly faster
# A micro-batch takes as many launches whatever its size. So a smaller model than this one needs more tokens to keep a
# GPU busy, in proportion and up to a limit.
_LARGE_MODEL_PARAMETERS, _MOST_TOKENS_OF_A_SMALL_MODEL = 8e9, 65536
_PLAIN_ROWS = 8  # as in TRL
# Below this a GPU waits for its host, so activation checkpointing is the faster way to save memory.
_FEW_TOKENS = 2048
_TOKEN_STEP = 512


@dataclass(frozen=True)
class Fit:
    plan: Plan
    memory: Memory
    fits: bool


def device_capacity(plan: Plan) -> float:
    """What the smallest device has free."""
    free = (gpu.total_bytes - gpu.used_bytes for gpu in plan.gpus_with_own_memory)
    return min(free, default=free_host_bytes() / plan.local_ranks)


def largest_limit(
    config: Config, placement: Placement, context: int = 1, parameters: float = _LARGE_MODEL_PARAMETERS
) -> MicroBatchLimit:
    """The largest micro-batch that is worth taking for a model of so many parameters, if memory allows."""
    if config.train.micro_batch_size != "auto":
        return MicroBatchLimit(rows=config.train.micro_batch_size)
    if config.speed == "off":
        return MicroBatchLimit(rows=_PLAIN_ROWS)
    tokens = _MOST_TOKENS[placement.kind]
    if placement.kind == "cuda" and parameters < _LARGE_MODEL_PARAMETERS:
        in_proportion = int(tokens * _LARGE_MODEL_PARAMETERS / parameters)
        tokens = min(in_proportion - in_proportion % _TOKEN_STEP, _MOST_TOKENS_OF_A_SMALL_MODEL)
    return MicroBatchLimit(tokens=tokens * context)


def cautious_limit(plan: Plan) -> MicroBatchLimit:
    """Where memory cannot be estimated."""
    return replace(limit := plan.micro_batch_limit, tokens=limit.tokens and min(limit.tokens, _FEW_TOKENS))


def largest_that_fits(model: MemoryModel, config: Config, plan: Plan, workload: Workload, capacity: float) -> Fit:
    """Or else the smallest."""
    largest = largest_limit(config, plan.placement, plan.context, model.parameters)
    for limit in _limits(config, largest, _TOKEN_STEP * plan.context):
        memory = model.estimate(config, tried := replace(plan, pass_limit=limit), workload, capacity)
        could_spare = config.chooses_checkpoints and not plan.layout.gathers_on_call and memory.recomputed_layers
        if (fits := memory.total <= capacity) and not (
            could_spare and (limit.tokens or 0) > _FEW_TOKENS * plan.context
        ):
            break
    return Fit(tried, memory, fits)


def _limits(config: Config, largest: MicroBatchLimit, step: int) -> Iterator[MicroBatchLimit]:
    """From the fastest down."""
    yield largest
    if config.train.micro_batch_size != "auto":
        return
    if largest.tokens:
        yield from (MicroBatchLimit(tokens) for tokens in range(largest.tokens - step, 0, -step))
    elif largest.rows:
        yield from (MicroBatchLimit(rows=largest.rows >> shift) for shift in range(1, largest.rows.bit_length()))
