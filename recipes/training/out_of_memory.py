"""When memory runs out: do the step again with less, or else save the run and say what to set."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn, TypeVar

import torch

from recipes.compat.models import local_part
from recipes.core.errors import RunError, is_lack_of_memory
from recipes.core.run import GIB, MicroBatchLimit
from recipes.distributed.group import from_all_ranks
from recipes.planning.micro_batches import largest_divisible_micro_batch
from recipes.run_folder.folder import checkpoint_steps
from recipes.run_folder.resume import command_to_continue
from recipes.terminal.console import command_line, warn
from recipes.training.steps import Step

T = TypeVar("T")
_ASK_THE_PLAN = f"`{command_line('plan')}` with the same overrides says what would fit."
_SMALLEST = "train.micro_batch_size=1 train.activation_checkpointing=true"
_MORE_MEMORY = "Free what other programs hold, or shard the model over more GPUs with parallel=fsdp."
_WHAT_TO_ADD = f"Add {_SMALLEST}. If that is not enough: {_MORE_MEMORY}"


def until_it_fits(trainer: Any, step: Step, work: Callable[[Step], T], *, trains: bool) -> T:
    """Do a step's micro-batches. If any rank runs out of memory, all take back what they did, and begin the step again.

    The first new try keeps the micro-batches as they are, and so their dropout, and only checkpoints more layers.
    """
    lockstep, random_state, failures = trainer.lockstep, RandomState(trainer), 0
    works_alone = not trainer.shards and trainer.run.plan.context == 1
    can_break_off = lockstep.knows_micro_batch(trains=trains) if lockstep else works_alone
    allowed = trainer.micro_batch_limit if trains else trainer.scoring_limit
    while True:
        if (limit := _least(step["limit"], allowed)) != step["limit"]:  # a loader's workers do not hear of a new limit
            step = trainer.step_collator(limit)(step["rows"])
        holdings = None
        try:
            with lockstep.micro_batches(len(step["micro_batches"]), trains=trains) if lockstep else nullcontext():
                result = work(step)
        except RuntimeError as error:
            if not (can_break_off and is_lack_of_memory(error)):
                raise
            holdings = _holdings(trainer)
        if holdings and lockstep:
            free_memory()
            lockstep.catch_up()
        short = [(rank, held) for rank, held in enumerate(from_all_ranks(holdings)) if held]
        if not short:
            return result
        can_go_on = not lockstep or lockstep.start_over()
        trainer.model.zero_grad()
        random_state.restore()
        free_memory()

        failures, (rank, held) = failures + 1, short[0]
        widths = trainer.step_collator(limit).widths(step["rows"])
        fullest = largest_divisible_micro_batch(widths, trainer.run.plan.data_ranks, limit)
        trouble = f"rank {rank} ran out of memory {_when(trainer)}"
        if not can_go_on:
            _save_and_stop(trainer, f"{trouble}. {held}\n{_WHAT_TO_ADD}")
        change = step_down(trainer, [] if trains and failures == 1 else fullest, trains=trains)
        if not change and failures > 1:
            _save_and_stop(trainer, f"{trouble}: {too_long(trainer, max(widths), held)}")
        warn(f"{trouble}. The step is done again{f'; {change}' if change else ''}.")


def step_down(trainer: Any, fullest: Sequence[int], *, trains: bool = True) -> str | None:
    """Give up speed for memory on every rank, given the widths in the fullest micro-batch. Says what changed."""
    changes, limit = [], trainer.micro_batch_limit if trains else trainer.scoring_limit
    if len(fullest) > 1 and trainer.micro_batch_limit.tokens:
        limit.tokens = sum(fullest) // 2
        changes.append(f"micro-batches now take up to {limit.tokens:,} tokens")
    elif len(fullest) > 1:
        limit.rows = len(fullest) // 2
        changes.append(f"micro-batches now take up to {limit.rows:,} rows")
    if trains and any(from_all_ranks([save() for save in trainer.when_short_of_memory].count(True))):
        changes.append("activation checkpointing covers more layers")
    return " and ".join(changes) or None


def too_long(trainer: Any, tokens: int, holdings: str | None = None) -> str:
    is_checkpointed = trainer.when_short_of_memory or trainer.args.activation_checkpointing
    fix = (
        f"{_MORE_MEMORY} A lower dataset.max_length fits too, but makes it a new run."
        if is_checkpointed
        else _WHAT_TO_ADD
    )
    return f"the longest row, of {tokens:,} tokens, does not fit even alone. {holdings or _holdings(trainer)}\n{fix}"


@contextmanager
def explaining_lack_of_memory(trainer: Any = None) -> Iterator[None]:
    """For wherever it cannot be made good. Without a trainer, around the making of one."""
    try:
        yield
    except RuntimeError as error:
        if not is_lack_of_memory(error):
            raise
        if trainer is None:
            raise RunError(f"memory ran out as the model was loaded. {_ASK_THE_PLAN}") from error
        trouble = f"rank {trainer.args.process_index} ran out of memory {_when(trainer)}"
        raise RunError(f"{trouble}. {_holdings(trainer)}\n{_WHAT_TO_ADD}{_where_it_continues(trainer)}") from error


class RandomState:
    """What dropout draws from, as it is now."""

    def __init__(self, trainer: Any) -> None:
        self._host = torch.get_rng_state()
        self._gpus = {gpu: torch.get_device_module(gpu).get_rng_state(gpu) for gpu in gpus_of(trainer)}

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        for gpu, state in self._gpus.items():
            torch.get_device_module(gpu).set_rng_state(state, gpu)


def gpus_of(trainer: Any) -> list[torch.device]:
    device, stages = trainer.args.device, trainer.run.plan.placement.stages
    return [torch.device("cuda", stage) for stage in range(stages)] if stages > 1 else [device] * (device.type != "cpu")


def free_memory() -> None:
    """Once the error has been let go of, since its traceback holds the micro-batch's tensors."""
    gc.collect()
    torch.cuda.empty_cache()


def _least(limit: MicroBatchLimit, other: MicroBatchLimit) -> MicroBatchLimit:
    tokens, rows = (
        min(filter(None, both), default=None) for both in ((limit.tokens, other.tokens), (limit.rows, other.rows))
    )
    return MicroBatchLimit(tokens, rows, limit.form)


def _save_and_stop(trainer: Any, message: str) -> NoReturn:
    if trainer.state.global_step and trainer.args.save_strategy != "no" and not trainer.nan_guard.doubts_weights:
        trainer.save_between_steps()
    raise RunError(f"{message}{_where_it_continues(trainer)}")


def _when(trainer: Any) -> str:
    return f"after step {step:,}" if (step := trainer.state.global_step) else "at the start"


def _where_it_continues(trainer: Any) -> str:
    if steps := checkpoint_steps(trainer.run.folder):
        return f"\nThe run is saved as of step {max(steps):,}. To go on: {command_to_continue(trainer.run)}"
    return "\nThe run has no checkpoint yet."


def _holdings(trainer: Any) -> str:
    parameters, device = list(trainer.model.parameters()), trainer.args.device
    state = [value for values in getattr(trainer.optimizer, "state", {}).values() for value in values.values()]
    held = {"weights": _size(parameters), "gradients": _size(p.grad for p in parameters), "optimizer": _size(state)}
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        reserved = torch.cuda.memory_reserved(device)
        held["activations and buffers"] = max(0, torch.cuda.max_memory_allocated(device) - sum(held.values()))
        held["CUDA itself and other programs"] = total - free - reserved
    return "In GiB, it held: " + ", ".join(f"{name} {size / GIB:.2f}" for name, size in held.items()) + "."


def _size(tensors: Iterable[Any]) -> int:
    return sum(local_part(one).nbytes for one in tensors if isinstance(one, torch.Tensor))
