"""Activation checkpointing of only as many layers as each micro-batch needs in order to fit.

The last layer is never checkpointed, since its backward pass comes first. The bytes that it saves for the backward pass
are measured, and predict what any layer will save in later micro-batches. The first micro-batch has no measurement yet,
so it checkpoints all other layers. No model needs a formula.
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
from recipes.models.experts import is_resident_weight
from recipes.planning.activation_checkpointing import layers_to_checkpoint

_LEAST_BUDGET = 1 << 30  # bytes; a budget that is no larger drops to zero instead of being halved
_TYPICAL_SAVED_PER_INPUT = 20  # a typical layer saves this many times the bytes of its input


class _Size(NamedTuple):
    """The size of a micro-batch, in the two ways that its activations grow."""

    tokens: int
    span: int  # the side of the largest attention matrix that is kept whole, or 1 if none is


class _Measurement(NamedTuple):
    """How many bytes the last layer saved for the backward pass, in a micro-batch of some size."""

    size: _Size
    saved_bytes: int


class Checkpointing:
    """Hooks on a model's decoder layers that choose, at the start of each forward pass, which of them to checkpoint."""

    def __init__(self, layers: list[nn.Module], budgets: dict[torch.device, int], span: Callable[..., int]) -> None:
        """Register the hooks.

        `budgets` holds the bytes that each device has for activations, in the order in which the devices hold layers.
        `span` takes a layer's hidden states and named arguments, and returns the micro-batch's `_Size.span`.
        """
        self._layers = layers
        self._budgets = budgets
        self._span = span
        self._offloads: dict[torch.device, Offload] = {}
        self._measurements: dict[int, _Measurement] = {}  # the latest for each power of two of tokens

        # Of the micro-batch that is running.
        self._size = _Size(tokens=1, span=1)
        self._saved_bytes_by_address: dict[int, int] = {}
        self._measuring = ExitStack()

        layers[0].register_forward_pre_hook(self._choose_layers, with_kwargs=True)
        layers[-1].register_forward_pre_hook(self._begin_measuring)
        layers[-1].register_forward_hook(self._end_measuring, always_call=True)

    def halve_budget(self) -> bool:
        """Cut each device's budget to half of what the largest micro-batch took. Return whether any was left to cut."""
        had_budget = any(budget > 0 for budget in self._budgets.values())
        most_per_layer = max((measured.saved_bytes for measured in self._measurements.values()), default=0)
        most_per_device = most_per_layer * len(self._layers) // len(self._budgets)

        halved = {}
        for device, budget in self._budgets.items():
            used = budget
            if most_per_device:
                used = min(budget, most_per_device)
            halved[device] = used // 2 if used > _LEAST_BUDGET else 0
        self._budgets = halved
        return had_budget

    def _choose_layers(self, first_layer: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        """Before the first layer runs, turn checkpointing on in as many of each device's layers as its budget needs."""
        if not (first_layer.training and torch.is_grad_enabled()):
            return
        self._end_offloading()  # a micro-batch that ran out of memory did not get to end it

        states = arguments[0] if arguments else named["hidden_states"]
        self._size = _Size(states.shape[:-1].numel(), self._span(states, named))
        predicted_bytes = self._predict_layer_bytes()
        layer_bytes = predicted_bytes or _TYPICAL_SAVED_PER_INPUT * states.nbytes

        for stage, (device, budget) in enumerate(self._budgets.items()):
            layers = self._layers_of_stage(stage)
            count, offloads = layers_to_checkpoint(len(layers), layer_bytes, states.nbytes, budget)
            if not predicted_bytes:  # nothing is measured yet, so the guess decides only whether to offload
                count = len(layers)
            recompute = checkpoint
            if offloads and device.type == "cuda":
                recompute = self._offload_of(device).checkpoint
            for layer in layers[:count]:
                layer.gradient_checkpointing = layer is not self._layers[-1]
                layer._gradient_checkpointing_func = functools.partial(recompute, use_reentrant=False)

    def _layers_of_stage(self, stage: int) -> list[nn.Module]:
        """Return the layers on the device with this index. A split model's devices hold equal runs of layers."""
        stages = len(self._budgets)
        depth = len(self._layers)
        return [layer for index, layer in enumerate(self._layers) if index * stages // depth == stage]

    def _offload_of(self, device: torch.device) -> Offload:
        if device not in self._offloads:
            self._offloads[device] = Offload(device)
        return self._offloads[device]

    def _end_offloading(self) -> None:
        for offload in self._offloads.values():
            offload.end_forward()

    def _predict_layer_bytes(self) -> float | None:
        """Return an upper bound on the bytes that one layer saves in this micro-batch, or None before any measurement.

        The bound holds for any sum of a fixed part, a part for each token and a part for each attention score.
        """
        bounds = []
        for size, saved_bytes in self._measurements.values():
            token_growth = max(1, self._size.tokens / size.tokens)
            span_growth = max(1, self._size.span / size.span)
            bounds.append(saved_bytes * token_growth * span_growth)
        return min(bounds, default=None)

    def _begin_measuring(self, last_layer: nn.Module, arguments: Any) -> None:
        """Before the last layer runs, turn checkpointing off again and start counting the tensors that it saves."""
        # If one layer's flag stayed on, TRL would take checkpointing to be on in all layers, and restore it that way.
        for layer in self._layers:
            layer.gradient_checkpointing = False
        self._end_offloading()

        self._saved_bytes_by_address.clear()
        if last_layer.training and torch.is_grad_enabled():
            self._measuring.enter_context(saved_tensors_hooks(self._count_saved, lambda tensor: tensor))

    def _count_saved(self, tensor: Tensor) -> Tensor:
        """Note the size of a tensor that autograd saves, once for each storage. The model's weights do not count."""
        base = tensor if tensor._base is None else tensor._base
        if not is_resident_weight(base):
            storage = tensor.untyped_storage()
            self._saved_bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    def _end_measuring(self, *_: Any) -> None:
        """After the last layer has run, stop counting and record how many bytes it saved."""
        self._measuring.close()
        if self._saved_bytes_by_address:
            saved_bytes = sum(self._saved_bytes_by_address.values())
            self._measurements[self._size.tokens.bit_length()] = _Measurement(self._size, saved_bytes)
