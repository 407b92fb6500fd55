"""Measures what a layer keeps for its backward pass, by running the model's own code on the meta device."""

from __future__ import annotations

import copy
import functools
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from recipes.models.mixers import mixers_of
from recipes.planning.skeleton import Skeleton
from recipes.planning.stand_ins import ComputeOptions, MetaAutocast, install_stand_ins

_TRIAL_LENGTH = 16  # short enough for any model's positions
_TRIAL_LENGTH_IF_RECURRENT = 256  # recurrent layers round a row up to this many tokens, or to a divisor of that


@dataclass(frozen=True)
class LayerActivations:
    """The bytes that an average layer keeps for its backward pass, as a function of the micro-batch's shape."""

    fixed_bytes: float
    bytes_per_token: float
    bytes_per_attention_score: float
    input_bytes_per_token: int  # the input is all that a checkpointed layer keeps

    def kept_bytes(self, tokens: int, attention_length: int) -> float:
        """Return the bytes for so many tokens, where `attention_length` is the side of the mask or score matrix."""
        return self.fixed_bytes + tokens * (self.bytes_per_token + attention_length * self.bytes_per_attention_score)


def measure_layer_activations(skeleton: Skeleton, compute: ComputeOptions) -> LayerActivations:
    """Return what the skeleton's layers keep for their backward pass, on average.

    The bytes are `fixed + tokens * (per_token + length * per_score)`. Three small batches give the three unknowns.
    """
    model, layer_counts, layer_list = copy.deepcopy((skeleton.model, skeleton.layer_counts, skeleton.layer_list))
    # Give the copy its full depth again, with each layer's representative in that layer's place.
    layer_list._modules = {str(place): layer_list._modules[name] for place, name in enumerate(skeleton.representatives)}
    install_stand_ins(model.train(), compute)

    length = _TRIAL_LENGTH_IF_RECURRENT if mixers_of(model) else _TRIAL_LENGTH
    mean_bytes = []
    for rows, tokens_per_row in ((2, length), (4, length), (2, 2 * length)):
        with MetaAutocast(compute), torch.device("meta"):
            calls = _measure_layers(model, list(layer_counts), rows, tokens_per_row)
        all_layers = sum(count * calls[layer].kept_bytes for layer, count in layer_counts.items())
        mean_bytes.append(all_layers / skeleton.depth)
    two_rows, four_rows, two_long_rows = mean_bytes

    # The last two batches have the same number of tokens, and differ only in their attention scores.
    per_score = (two_long_rows - four_rows) / (4 * length**2)
    per_token = (four_rows - two_rows) / (2 * length) - per_score * length
    return LayerActivations(
        fixed_bytes=2 * two_rows - four_rows,
        bytes_per_token=per_token,
        bytes_per_attention_score=per_score,
        input_bytes_per_token=calls[layer_list[0]].input_bytes_per_token,
    )


@dataclass(frozen=True)
class _MeasuredCall:
    """One forward pass of one layer."""

    kept_bytes: int
    input_bytes_per_token: int
    output: Any


class _AllLayersMeasured(Exception):
    """Ends the model's forward pass early."""


def _measure_layers(
    model: nn.Module, layers: list[nn.Module], rows: int, length: int
) -> dict[nn.Module, _MeasuredCall]:
    """Run the model on a batch until it has called each of the layers, and return each layer's first call.

    A layer that is called again only repeats its output.
    """
    calls: dict[nn.Module, _MeasuredCall] = {}

    def measure_once(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if layer not in calls:
            if not args:
                args = (kwargs.pop("hidden_states"),)
            calls[layer] = _measure_call(layer, args, kwargs)
        if len(calls) == len(layers):
            raise _AllLayersMeasured
        return calls[layer].output

    for layer in layers:
        layer.forward = functools.partial(measure_once, layer)

    input_ids = torch.zeros(rows, length, dtype=torch.long)
    try:
        # With a ready 4D mask, a model need not read values, which meta tensors lack. Some models refuse such a mask.
        with suppress(RuntimeError, ValueError, TypeError):
            model(input_ids=input_ids, attention_mask=torch.zeros(rows, 1, length, length), use_cache=False)
        model(input_ids=input_ids, use_cache=False)
    except _AllLayersMeasured:
        return calls
    raise RuntimeError("its layers are never called")


def _measure_call(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _MeasuredCall:
    """Run a layer forward, and count the bytes that autograd saves. `args[0]` is the hidden states.

    The layer's weights do not count. Nor do its other arguments, since all layers share the mask and rotary angles.
    """
    hidden_states = args[0].detach().requires_grad_().clone()
    other_arguments = torch.utils._pytree.tree_leaves((args[1:], kwargs))
    not_counted = [*layer.parameters(), *layer.buffers()]
    not_counted.extend(argument for argument in other_arguments if isinstance(argument, Tensor))

    # Autograd holds the only strong references, so what a dropped branch of the graph has saved leaves this set.
    storage_getters = weakref.WeakSet[Any]()

    def note_saved(tensor: Tensor) -> Any:
        get_storage = functools.partial(tensor.detach().untyped_storage)
        storage_getters.add(get_storage)
        return get_storage

    with torch.autograd.graph.saved_tensors_hooks(note_saved, lambda _: None):
        output = type(layer).forward(layer, hidden_states, *args[1:], **kwargs)

    saved = {get_storage() for get_storage in storage_getters}
    saved -= {tensor.untyped_storage() for tensor in not_counted}
    return _MeasuredCall(
        kept_bytes=sum(storage.nbytes() for storage in saved),
        input_bytes_per_token=hidden_states[0, 0].nbytes,
        output=output,
    )
