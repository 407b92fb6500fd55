"""When memory runs out: do the step again with less, or else say what to set."""

from __future__ import annotations

import dataclasses
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch

from recipes.compat.models import local_shard
from recipes.core.errors import RunError, is_lack_of_memory
from recipes.core.run import GIB, MicroBatchLimit, Run
from recipes.core.trainer import RankState
from recipes.distributed.group import from_all_ranks
from recipes.planning.micro_batches import largest_divisible_micro_batch
from recipes.run_folder.folder import checkpoint_steps
from recipes.run_folder.resume import command_to_continue
from recipes.terminal.console import command_line, warn
from recipes.training.steps import Step, StepCollator

T = TypeVar("T")
_ASK_THE_PLAN = f"`{command_line('plan')}` with the same overrides says what would fit."
_SMALLEST = "train.micro_batch_size=1 train.activation_checkpointing=true"
_MORE_MEMORY = "Free what other programs hold, or shard the model over more GPUs with parallel=fsdp."
_WHAT_TO_ADD = f"Add {_SMALLEST}. If that is not enough: {_MORE_MEMORY}"


class StepDoesNotFit(Exception):
    """Raised on every rank when a step cannot be made to fit. The weights are those of the last whole step."""


class MemoryRecovery:
    """Gives up speed for memory until a step fits. All ranks call its methods together, and so change alike."""

    def __init__(self, savers: Sequence[Callable[[], bool]], *, is_checkpointing: bool) -> None:
        """Take the functions that each checkpoint more layers, and return whether they could.

        `is_checkpointing` says whether the trainer itself checkpoints all activations.
        """
        self._scoring_limit = MicroBatchLimit()  # a further one, once held-out rows have run out of memory
        self._savers = savers
        self._is_checkpointing = is_checkpointing

    def until_it_fits(
        self, rank: RankState, collator: StepCollator, step: Step, work: Callable[[Step], T], *, trains: bool
    ) -> T:
        """Return `work(step)`. If any rank runs out of memory, all take back what they did, and try again with less.

        The first new try of a training step keeps its micro-batches, and so their dropout, and only checkpoints more
        layers. Later tries lower the collator's limit for good. Raises `StepDoesNotFit` if nothing is left to give up.
        """
        random_state = RandomState(rank.gpus)
        can_break_off = _can_break_off(rank, trains=trains)
        failures = 0
        while True:
            # A loader's workers do not hear of a new limit, so their steps are dealt again here.
            limit = _stricter(step["limit"], self._limit_to_lower(collator.limit, trains=trains))
            if limit != step["limit"]:
                step = dataclasses.replace(collator, limit=limit)(step["rows"])

            result, own_holdings = _attempt(rank, step, work, trains=trains, can_break_off=can_break_off)
            short_ranks = [(index, holdings) for index, holdings in enumerate(from_all_ranks(own_holdings)) if holdings]
            if not short_ranks:
                return result

            failures += 1
            can_go_on = rank.lockstep is None or rank.lockstep.start_over()
            rank.model.zero_grad()
            random_state.restore()
            free_memory()

            index, holdings = short_ranks[0]
            trouble = f"rank {index} ran out of memory {_when(rank.step)}"
            if not can_go_on:
                raise StepDoesNotFit(f"{trouble}. {holdings}\n{_WHAT_TO_ADD}")
            widths = dataclasses.replace(collator, limit=limit).widths(step["rows"])
            if trains and failures == 1:
                fullest = []
            else:
                fullest = largest_divisible_micro_batch(widths, rank.run.plan.data_ranks, limit)

            change = self.step_down(collator.limit, fullest, trains=trains)
            if change:
                warn(f"{trouble}. The step is done again; {change}.")
            elif failures == 1:
                warn(f"{trouble}. The step is done again.")
            else:
                raise StepDoesNotFit(f"{trouble}: {self.too_long(max(widths), holdings)}")

    def step_down(self, training_limit: MicroBatchLimit, fullest: Sequence[int], *, trains: bool = True) -> str | None:
        """Halve the micro-batches and checkpoint more layers. Return what changed, in words, or None if nothing could.

        `fullest` has the width of each row in the fullest micro-batch. One of a single row cannot be halved.
        """
        limit = self._limit_to_lower(training_limit, trains=trains)
        changes = []
        if len(fullest) > 1 and training_limit.tokens:
            limit.tokens = sum(fullest) // 2
            changes.append(f"micro-batches now take up to {limit.tokens:,} tokens")
        elif len(fullest) > 1:
            limit.rows = len(fullest) // 2
            changes.append(f"micro-batches now take up to {limit.rows:,} rows")

        if trains:
            have_saved = [save() for save in self._savers]
            if any(from_all_ranks(any(have_saved))):
                changes.append("activation checkpointing covers more layers")
        if not changes:
            return None
        return " and ".join(changes)

    def too_long(self, tokens: int, holdings: str) -> str:
        """Return the message, with its fix, for a row of this many tokens that does not fit even alone."""
        if self._savers or self._is_checkpointing:
            fix = f"{_MORE_MEMORY} A lower dataset.max_length fits too, but makes it a new run."
        else:
            fix = _WHAT_TO_ADD
        return f"the longest row, of {tokens:,} tokens, does not fit even alone. {holdings}\n{fix}"

    def _limit_to_lower(self, training_limit: MicroBatchLimit, *, trains: bool) -> MicroBatchLimit:
        """Return the limit that lack of memory lowers in training, or the one that it lowers for held-out rows."""
        return training_limit if trains else self._scoring_limit


class RandomState:
    """A copy of the state of the random generators that dropout draws from, on the host and on these GPUs."""

    def __init__(self, gpus: Iterable[torch.device]) -> None:
        self._host = torch.get_rng_state()
        self._gpus = {gpu: torch.get_device_module(gpu).get_rng_state(gpu) for gpu in gpus}

    def restore(self) -> None:
        """Put the generators back in the state that they had when this copy was made."""
        torch.set_rng_state(self._host)
        for gpu, state in self._gpus.items():
            torch.get_device_module(gpu).set_rng_state(state, gpu)


@contextmanager
def explaining_lack_of_memory_in_loading() -> Iterator[None]:
    """Turn running out of memory into a `RunError` that points to the plan."""
    try:
        yield
    except RuntimeError as error:
        if not is_lack_of_memory(error):
            raise
        raise RunError(f"memory ran out as the model was loaded. {_ASK_THE_PLAN}") from error


@contextmanager
def explaining_lack_of_memory(current_state: Callable[[], RankState]) -> Iterator[None]:
    """Turn running out of memory, where no step can be done again, into a `RunError` that says what the rank held."""
    try:
        yield
    except RuntimeError as error:
        if not is_lack_of_memory(error):
            raise
        rank = current_state()
        trouble = f"rank {rank.index} ran out of memory {_when(rank.step)}"
        raise RunError(f"{trouble}. {holdings_of(rank)}\n{_WHAT_TO_ADD}{where_it_continues(rank.run)}") from error


def free_memory() -> None:
    """Give unused memory back to the GPU. Call it outside the `except`, whose traceback holds the step's tensors."""
    gc.collect()
    torch.cuda.empty_cache()


def where_it_continues(run: Run) -> str:
    """Return a line that names the run's latest checkpoint and the command that continues from it."""
    steps = checkpoint_steps(run.folder)
    if not steps:
        return "\nThe run has no checkpoint yet."
    return f"\nThe run is saved as of step {max(steps):,}. To go on: {command_to_continue(run)}"


def holdings_of(rank: RankState) -> str:
    """Return a sentence that says what takes this rank's memory."""
    parameters = list(rank.model.parameters())
    optimizer_state = []
    for of_parameter in getattr(rank.optimizer, "state", {}).values():
        optimizer_state.extend(of_parameter.values())
    held = {
        "weights": _local_bytes(parameters),
        "gradients": _local_bytes(parameter.grad for parameter in parameters),
        "optimizer": _local_bytes(optimizer_state),
    }
    if rank.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(rank.device)
        held["activations and buffers"] = max(0, torch.cuda.max_memory_allocated(rank.device) - sum(held.values()))
        held["CUDA itself and other programs"] = total - free - torch.cuda.memory_reserved(rank.device)
    return "In GiB, it held: " + ", ".join(f"{name} {size / GIB:.2f}" for name, size in held.items()) + "."


def _can_break_off(rank: RankState, *, trains: bool) -> bool:
    """Return whether a rank can give up in the middle of a step without leaving the others waiting for it."""
    if rank.lockstep:
        return rank.lockstep.knows_micro_batch(trains=trains)
    return not rank.shards and rank.run.plan.context == 1


def _attempt(
    rank: RankState, step: Step, work: Callable[[Step], Any], *, trains: bool, can_break_off: bool
) -> tuple[Any, str | None]:
    """Return `work(step)` and None, or, if this rank runs out of memory, None and what the rank held."""
    try:
        with ExitStack() as stack:
            if rank.lockstep:
                stack.enter_context(rank.lockstep.micro_batches(len(step["micro_batches"]), trains=trains))
            return work(step), None
    except RuntimeError as error:
        if not (can_break_off and is_lack_of_memory(error)):
            raise
        holdings = holdings_of(rank)
    if rank.lockstep:
        free_memory()
        rank.lockstep.catch_up()
    return None, holdings


def _stricter(limit: MicroBatchLimit, other: MicroBatchLimit) -> MicroBatchLimit:
    """Return a limit that keeps within both, and counts tokens as the first does."""
    return MicroBatchLimit(_least_given(limit.tokens, other.tokens), _least_given(limit.rows, other.rows), limit.form)


def _least_given(*bounds: int | None) -> int | None:
    """Return the least of the bounds that are set, or None if none is."""
    return min((bound for bound in bounds if bound), default=None)


def _when(step: int) -> str:
    """Return the words for the moment at which this many steps are done."""
    if step == 0:
        return "at the start"
    return f"after step {step:,}"


def _local_bytes(values: Iterable[Any]) -> int:
    """Return the bytes that this rank holds of the tensors among these values."""
    return sum(local_shard(value).nbytes for value in values if isinstance(value, torch.Tensor))
