"""Finds the largest micro-batch that fits a device's memory. The size changes a run's speed, but not its result."""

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

_MOST_TOKENS = {"cpu": 512, "mps": 1024, "cuda": 8192}  # larger micro-batches are hardly faster
# A micro-batch takes as many kernel launches whatever its size. So a smaller model than this needs more tokens to keep
# a GPU busy, in proportion and up to a limit.
_LARGE_MODEL_PARAMETERS = 8e9
_MOST_TOKENS_OF_A_SMALL_MODEL = 65536
_ROWS_WITHOUT_FAST_PATH = 8  # as in TRL
# With fewer tokens a GPU waits for its host, so activation checkpointing is then the faster way to save memory.
_FEWEST_EFFICIENT_TOKENS = 2048
_TOKEN_STEP = 512


@dataclass(frozen=True)
class Fit:
    """A plan, the memory that it needs, and whether a device has that much."""

    plan: Plan
    memory: Memory
    fits: bool


def device_capacity(plan: Plan) -> float:
    """Return the free bytes of the plan's fullest GPU, or a rank's share of free host memory if no GPU has its own."""
    free = (gpu.total_bytes - gpu.used_bytes for gpu in plan.gpus_with_own_memory)
    return min(free, default=free_host_bytes() / plan.local_ranks)


def largest_limit(
    config: Config, placement: Placement, context: int = 1, parameters: float = _LARGE_MODEL_PARAMETERS
) -> MicroBatchLimit:
    """Return the largest micro-batch that is worth taking for a model of so many parameters, if memory allows."""
    if config.train.micro_batch_size != "auto":
        return MicroBatchLimit(rows=config.train.micro_batch_size)
    if config.speed == "off":
        return MicroBatchLimit(rows=_ROWS_WITHOUT_FAST_PATH)

    tokens = _MOST_TOKENS[placement.kind]
    if placement.kind == "cuda" and parameters < _LARGE_MODEL_PARAMETERS:
        in_proportion = int(tokens * _LARGE_MODEL_PARAMETERS / parameters)
        tokens = min(in_proportion - in_proportion % _TOKEN_STEP, _MOST_TOKENS_OF_A_SMALL_MODEL)
    return MicroBatchLimit(tokens=tokens * context)


def cautious_limit(plan: Plan) -> MicroBatchLimit:
    """Return the plan's limit with few tokens, for a run whose memory cannot be estimated."""
    limit = replace(plan.micro_batch_limit)
    if limit.tokens:
        limit.tokens = min(limit.tokens, _FEWEST_EFFICIENT_TOKENS)
    return limit


def fit_micro_batch(model: MemoryModel, config: Config, plan: Plan, workload: Workload, capacity: float) -> Fit:
    """Return the plan with the largest micro-batch that fits in `capacity` bytes, or with the smallest if none fits.

    A micro-batch that fits only by checkpointing layers is passed over while smaller ones still keep a GPU busy.
    """
    largest = largest_limit(config, plan.placement, plan.context, model.parameters)
    checkpoints_on_demand = config.chooses_checkpoints and not plan.layout.gathers_on_call

    for limit in _limits_to_try(config, largest, _TOKEN_STEP * plan.context):
        candidate = replace(plan, micro_batch_limit=limit)
        memory = model.estimate(config, candidate, workload, capacity)
        fit = Fit(candidate, memory, fits=memory.total <= capacity)

        has_tokens_to_spare = (limit.tokens or 0) > _FEWEST_EFFICIENT_TOKENS * plan.context
        smaller_is_faster = checkpoints_on_demand and memory.recomputed_layers > 0 and has_tokens_to_spare
        if fit.fits and not smaller_is_faster:
            break
    return fit


def _limits_to_try(config: Config, largest: MicroBatchLimit, token_step: int) -> Iterator[MicroBatchLimit]:
    """Yield `largest` and then ever smaller limits, unless the user has set the micro-batch's size."""
    yield largest
    if config.train.micro_batch_size != "auto":
        return

    if largest.tokens:
        for tokens in range(largest.tokens - token_step, 0, -token_step):
            yield MicroBatchLimit(tokens=tokens)
    elif largest.rows:
        rows = largest.rows
        while rows > 1:
            rows //= 2
            yield MicroBatchLimit(rows=rows)
