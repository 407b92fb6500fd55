"""Activation checkpointing of only as many layers as each micro-batch needs in order to fit.

The last layer is never checkpointed, since its backward pass comes first. What it keeps is measured, and tells what any
layer will keep in later micro-batches. So the first one checkpoints all the others, and no model needs a formula.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from plugins.fast.offload import Offload
from recipes.models.experts import is_lasting
from recipes.planning.activation_checkpointing import layers_to_checkpoint

_LEAST_BUDGET = 1 << 30


class Size(NamedTuple):
    tokens: int
    span: int  # the side of the largest attention matrix that is kept whole, or 1 if none is


class Checkpointing:
    def __init__(self, layers: list[nn.Module], budgets: dict[torch.device, int], span: Callable[..., int]) -> None:
        """`span` takes a layer's hidden states and named arguments."""
        self._layers, self._budgets, self._span = layers, budgets, span
        self._measured: dict[int, tuple[Size, int]] = {}  # the latest micro-batch of each order of magnitude
        self._size, self._kept, self._measuring = Size(1, 1), dict[int, int](), ExitStack()
        self._offloads: dict[torch.device, Offload] = {}
        layers[0].register_forward_pre_hook(self._choose, with_kwargs=True)
        layers[-1].register_forward_pre_hook(self._begin_measuring)
        layers[-1].register_forward_hook(self._end_measuring, always_call=True)

    def halve_budget(self) -> bool:
        """Half of what the largest micro-batch took."""
        had_some = any(budget > 0 for budget in self._budgets.values())
        unlimited = (
            max((kept for _, kept in self._measured.values()), default=0) * len(self._layers) // len(self._budgets)
        )
        used = {device: min(budget, unlimited or budget) for device, budget in self._budgets.items()}
        self._budgets = {device: budget // 2 if budget > _LEAST_BUDGET else 0 for device, budget in used.items()}
        return had_some

    def _choose(self, first: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        if not (first.training and torch.is_grad_enabled()):
            return
        self._end_offloading()  # of a micro-batch that ran out of memory
        states = arguments[0] if arguments else named["hidden_states"]
        self._size = Size(states.shape[:-1].numel(), self._span(states, named))
        layer_bytes, stages, depth = self._layer_bytes(), len(self._budgets), len(self._layers)
        for stage, (device, budget) in enumerate(self._budgets.items()):
            own = [layer for index, layer in enumerate(self._layers) if index * stages // depth == stage]
            # Before anything is measured, a layer is taken to keep what a usual one does.
            count, offloads = layers_to_checkpoint(len(own), layer_bytes or 20 * states.nbytes, states.nbytes, budget)
            recompute = self._offload(device).checkpoint if offloads and device.type == "cuda" else checkpoint
            for layer in own[: count if layer_bytes else None]:
                layer.gradient_checkpointing = layer is not self._layers[-1]
                layer._gradient_checkpointing_func = functools.partial(recompute, use_reentrant=False)

    def _offload(self, device: torch.device) -> Offload:
        if device not in self._offloads:
            self._offloads[device] = Offload(device)
        return self._offloads[device]

    def _end_offloading(self) -> None:
        for offload in self._offloads.values():
            offload.end_forward()

    def _layer_bytes(self) -> float | None:
        """A bound that holds for any sum of a fixed part, one per token and one per attention score."""
        now = self._size
        bounds = (
            kept * max(1, now.tokens / then.tokens) * max(1, now.span / then.span)
            for then, kept in self._measured.values()
        )
        return min(bounds, default=None)

    def _begin_measuring(self, last: nn.Module, arguments: Any) -> None:
        for layer in self._layers:  # TRL would take a flag that stays on for all layers' and restore it so
            layer.gradient_checkpointing = False
        self._end_offloading()
        self._kept.clear()
        if last.training and torch.is_grad_enabled():
            self._measuring.enter_context(saved_tensors_hooks(self._count, lambda tensor: tensor))

    def _count(self, tensor: Tensor) -> Tensor:
        if not is_lasting(tensor if tensor._base is None else tensor._base):
            storage = tensor.untyped_storage()
            self._kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    def _end_measuring(self, *_: Any) -> None:
        self._measuring.close()
        if self._kept:
            self._measured[self._size.tokens.bit_length()] = self._size, sum(self._kept.values())
