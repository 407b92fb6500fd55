"""Lets a rank of `parallel=fsdp` leave a step that it cannot finish, without leaving the others waiting.

Every micro-batch makes the same collectives. A rank that fails makes the rest of them on zeros, so the others finish
the step with results that are then thrown away, and all meet again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

_Collective = Callable[[], object]  # repeats one all-gather or reduce-scatter, on zeros


class FsdpLockstep:
    """Records the collectives that FSDP makes in a micro-batch, so that a rank that fails can make those it missed."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        """Start recording the collectives of the sharded `modules`, of which the root must be the last."""
        self._modules = modules
        self._per_micro_batch: dict[bool, list[_Collective]] = {}  # by whether the micro-batch has a backward pass
        self._made: list[_Collective] = []
        self._missed: list[_Collective] = []
        for module in modules:
            module.set_custom_all_gather(_RecordedCollective(DefaultAllGather(), self._made))
            module.set_custom_reduce_scatter(_RecordedCollective(DefaultReduceScatter(), self._made))

    def knows_micro_batch(self, *, trains: bool) -> bool:
        """Return whether a whole micro-batch of this kind has been recorded, so that `catch_up` would work in one."""
        return trains in self._per_micro_batch

    @contextmanager
    def micro_batches(self, count: int, *, trains: bool) -> Iterator[None]:
        """Record the collectives of the `count` micro-batches in this block. If it fails, note which were missed."""
        self._made.clear()
        try:
            yield
        except Exception:
            expected = self._per_micro_batch.get(trains, []) * count
            self._missed = expected[len(self._made) :]
            raise
        self._per_micro_batch[trains] = self._made[: len(self._made) // count]

    def catch_up(self) -> None:
        """On a rank that failed, make the missed collectives on zeros, so that the other ranks can finish the step."""
        self._free_gradients_and_reshard()
        while self._missed:
            collective = self._missed.pop(0)
            collective()

    def start_over(self) -> bool:
        """On every rank, reset FSDP after a failed step. Return whether a further micro-batch can run."""
        self._free_gradients_and_reshard()
        root = self._modules[-1]
        if not hasattr(root, "reset_iter_state"):  # torch 2.11 lacks it
            return False
        root.reset_iter_state()
        return True

    def _free_gradients_and_reshard(self) -> None:
        root = self._modules[-1]
        root.zero_grad()  # this also reaches the weights that are gathered at the moment
        for module in self._modules:
            module.reshard()


class _RecordedCollective:
    """Wraps FSDP's all-gather or reduce-scatter, and notes in the list `made` how to repeat each call."""

    def __init__(self, original: Any, made: list[_Collective]) -> None:
        self._original = original
        self._made = made
        self.allocate = original.allocate

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        """Make the collective, and record a function that repeats it on zeros. The record keeps neither tensor."""
        zeros = functools.partial(torch.zeros, dtype=input_tensor.dtype, device=input_tensor.device)
        output_shape = output_tensor.shape
        input_shape = input_tensor.shape

        def repeat_on_zeros() -> object:
            blocking_options = options | {"async_op": False}
            return self._original(zeros(output_shape), zeros(input_shape), **blocking_options)

        work = self._original(output_tensor, input_tensor, **options)
        self._made.append(repeat_on_zeros)
        return work
