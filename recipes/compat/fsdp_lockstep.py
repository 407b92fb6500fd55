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

_Collective = Callable[[], object]


class FsdpLockstep:
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        """The sharded modules, with the root last."""
        self._modules = modules
        self._of_one: dict[bool, list[_Collective]] = {}  # with a backward pass, and without
        self._made: list[_Collective] = []
        self._owed: list[_Collective] = []
        for module in modules:
            module.set_custom_all_gather(_Noted(DefaultAllGather(), self._made))
            module.set_custom_reduce_scatter(_Noted(DefaultReduceScatter(), self._made))

    def knows_micro_batch(self, *, trains: bool) -> bool:
        return trains in self._of_one

    @contextmanager
    def micro_batches(self, count: int, *, trains: bool) -> Iterator[None]:
        self._made.clear()
        try:
            yield
        except Exception:
            self._owed = (self._of_one.get(trains, []) * count)[len(self._made) :]
            raise
        self._of_one[trains] = self._made[: len(self._made) // count]

    def catch_up(self) -> None:
        self._let_go()
        while self._owed:
            self._owed.pop(0)()

    def start_over(self) -> bool:
        self._let_go()
        root = self._modules[-1]
        if can_reset := hasattr(root, "reset_iter_state"):  # torch 2.11 cannot
            root.reset_iter_state()
        return can_reset

    def _let_go(self) -> None:
        self._modules[-1].zero_grad()  # also of the weights that are whole just now
        for module in self._modules:
            module.reshard()


class _Noted:
    """One of FSDP's two collectives, which notes how to make each call again."""

    def __init__(self, usual: Any, made: list[_Collective]) -> None:
        self._usual, self._made, self.allocate = usual, made, usual.allocate

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        zeros = functools.partial(torch.zeros, dtype=input_tensor.dtype, device=input_tensor.device)
        sizes = output_tensor.shape, input_tensor.shape
        work = self._usual(output_tensor, input_tensor, **options)
        self._made.append(lambda: self._usual(*map(zeros, sizes), **options | {"async_op": False}))
        return work
