"""Hooks that take a batch's padding out on its way into the model, and give the results the batch's shape again.

TRL's collators and losses see only the batches that they know. TRL's fused head gets only the states that predict a
token. All that decides the layout is read on the host, so nothing here waits for a GPU.
"""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from plugins.fast.attention import needs_no_mask
from plugins.fast.context import ContextGroup
from plugins.fast.head import cpu_head
from plugins.fast.parts import Part, Parts
from plugins.fast.varlen import ROW_MARKS, Varlen
from recipes.compat.models import causal_model
from recipes.compat.patching import replacing_head
from recipes.core.run import NO_LOSS
from recipes.images.vision import IMAGE_INPUTS, TOKEN_TYPES
from recipes.system.transfer import on_host, to_device

_BATCH_INPUTS = {"input_ids", "attention_mask", "position_ids", "labels", *ROW_MARKS}
_PASSED_THROUGH = {"use_cache", "fused_lm_head", "output_router_logits"}
_PER_TOKEN_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "label_mask")


class _HostBatch(NamedTuple):
    """A batch's tokens on the host. All three tensors have the batch's shape."""

    input_ids: Tensor
    starts: Tensor  # true at the first token of each row; with packing, one line of the batch holds several rows
    is_real: Tensor  # false for padding


@dataclass(frozen=True)
class _Call:
    """What is needed to give the results of the running forward pass the batch's shape."""

    # Indices into the joined sequence: of the states that the fused head needs, or without that head of every token.
    places: Tensor
    # Only with the fused head: the index of each of its results among the flattened labels, and the labels' shape.
    label_indices: Tensor | None = None
    labels_shape: tuple[int, ...] = ()


class PaddingFree:
    """The hooks on one model. They do nothing while `Part.PADDING_FREE` is off."""

    def __init__(
        self, model: Any, parts_on: Parts, max_positions: int | None, context: ContextGroup | None, *, has_mixers: bool
    ) -> None:
        """Register the hooks. `has_mixers` says that the model has recurrent or convolutional layers."""
        self._parts_on = parts_on
        self._max_positions = max_positions
        self._context = context
        self._has_mixers = has_mixers
        self._call: _Call | None = None
        self._undo_after_call = ExitStack()

        model.register_forward_pre_hook(self._remove_padding, with_kwargs=True)
        model.register_forward_hook(self._restore_batch_shape, always_call=True)
        backbone_of(model).register_forward_hook(self._select_scored_states)

    @property
    def _active_context(self) -> ContextGroup | None:
        """The ranks that share this rank's tokens, or None while context parallelism is off."""
        if Part.CONTEXT in self._parts_on:
            return self._context
        return None

    @property
    def _attention_kernel(self) -> Part | None:
        """The attention kernel that takes all rows in one call, or None if no such kernel is on."""
        for kernel in (Part.FLASH, Part.EFFICIENT):
            if kernel in self._parts_on:
                return kernel
        return None

    def _remove_padding(self, model: Any, arguments: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        """Before the model runs, return its arguments with all rows joined into one, or None to leave them alone."""
        if Part.PADDING_FREE not in self._parts_on or len(arguments) > 1:
            return None
        if arguments:
            inputs = {"input_ids": arguments[0]} | inputs
        batch = _read_batch(inputs)
        if batch is None:
            return None

        layout = Varlen(batch.input_ids, batch.starts, batch.is_real, shares=Part.SHARED in self._parts_on)
        joined = self._joined_inputs(model, inputs, batch, layout)
        if joined is None:
            return None

        device = inputs["input_ids"].device
        if inputs.get("fused_lm_head"):
            joined["shift_labels"] = self._prepare_fused_head(inputs["labels"][:, 1:], batch, layout, device)
        else:
            self._call = _Call(to_device(layout.places, device))
        needs_no_mask.set(Part.ATTENTION in self._parts_on)
        return (), joined

    def _joined_inputs(
        self, model: Any, inputs: dict[str, Any], batch: _HostBatch, layout: Varlen
    ) -> dict[str, Any] | None:
        """Return the model's inputs for the joined sequence, without labels, or None if that sequence is too long."""
        device = inputs["input_ids"].device
        joined = {name: inputs[name] for name in _PASSED_THROUGH & inputs.keys()}
        joined["input_ids"] = layout.on(device, "input_ids")
        joined["position_ids"] = layout.on(device, "position_ids")

        images = {name: value for name, value in inputs.items() if name.startswith(IMAGE_INPUTS)}
        if images:
            joined |= images
            joined |= _joined_vision_inputs(backbone_of(model), images, batch, joined["position_ids"])

        context = self._active_context
        if context:
            joined["input_ids"] = context.own_part(joined["input_ids"])
            joined["position_ids"] = context.own_part(joined["position_ids"])
            joined["context"] = context

        if Part.ATTENTION in self._parts_on:
            joined["varlen"] = layout
            joined["attention_kernel"] = self._attention_kernel
            # Without a mask, transformers would read the positions back to see where rows begin.
            joined["attention_mask"] = torch.ones_like(joined["input_ids"], dtype=torch.bool)
        elif self._max_positions and layout.size > self._max_positions:  # GPT-Neo takes no more, even as several rows
            return None
        else:
            joined |= layout.row_marks(device)

        if self._has_mixers:
            joined["rows"] = layout
        return joined

    def _prepare_fused_head(self, labels: Tensor, batch: _HostBatch, layout: Varlen, device: torch.device) -> Tensor:
        """Note in `_call` which states the fused head will score on this rank, and return the labels of those states.

        `labels` are already shifted, so that each is the token that the state at its index predicts.
        """
        # On a GPU the head itself leaves out the tokens without loss.
        is_scored = batch.is_real[:, 1:] if labels.is_cuda else labels.cpu() != NO_LOSS

        places = layout.places[:, :-1]
        own = range(layout.size)
        if self._active_context:
            own = self._active_context.own_range(layout.size)
        is_scored = is_scored & (places >= own.start) & (places < own.stop)

        label_indices = to_device(is_scored.flatten().nonzero()[:, 0], device)
        scored_labels = labels.flatten().index_select(0, label_indices)[None]
        self._call = _Call(to_device(places[is_scored] - own.start, device), label_indices, labels.shape)
        if labels.is_cpu:
            self._undo_after_call.enter_context(replacing_head(cpu_head))
        return scored_labels

    def _select_scored_states(self, backbone: Any, arguments: Any, output: Any) -> None:
        """After the backbone has run, keep only the hidden states that the fused head will score."""
        if self._call and self._call.label_indices is not None:
            states = output.last_hidden_state
            output.last_hidden_state = states.index_select(1, self._call.places.to(states.device))

    def _restore_batch_shape(self, model: Any, arguments: Any, output: Any) -> None:
        """After the model has run or failed, undo what `_remove_padding` set, and lay the output out as the batch."""
        call = self._call
        self._call = None
        needs_no_mask.set(False)
        self._undo_after_call.close()
        if call is None or output is None:
            return

        context = self._active_context
        if call.label_indices is not None:
            _restore_head_outputs(output, call, context)
            return
        if context:
            output.logits = context.joined(output.logits)
        output.logits = output.logits[0][call.places]


def backbone_of(model: Any) -> Any:
    """Return the transformers model without its language-model head."""
    return causal_model(model).base_model


def decoder_layers(model: Any) -> list[torch.nn.Module]:
    """Return the model's decoder layers. The list is empty if the model does not mark them as checkpointable."""
    modules = backbone_of(model).get_decoder().modules()
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def _read_batch(inputs: dict[str, Any]) -> _HostBatch | None:
    """Return the tokens of a model call on the host, or None for any call but one with a collator's plain batch."""
    is_scoring = inputs.get("fused_lm_head") or (inputs.get("use_cache") is False and "labels" not in inputs)
    other_names = inputs.keys() - _BATCH_INPUTS - _PASSED_THROUGH
    has_only_known_inputs = all(name.startswith(IMAGE_INPUTS) for name in other_names)
    if not (is_scoring and has_only_known_inputs and "input_ids" in inputs):
        return None

    ids = inputs["input_ids"]
    assert ids is not None
    positions = inputs.get("position_ids")
    if positions is None:
        positions = torch.arange(ids.shape[1]).expand(ids.shape)
    positions = on_host(positions)

    mask = inputs.get("attention_mask")
    is_real = torch.ones(ids.shape, dtype=torch.bool) if mask is None else on_host(mask).bool()

    if not positions.shape == is_real.shape == ids.shape:
        return None
    if not _counts_up_from_zero(positions) or _has_padding_before_a_token(is_real):
        return None
    return _HostBatch(on_host(ids), positions == 0, is_real)


def _counts_up_from_zero(positions: Tensor) -> bool:
    """Return whether each line starts at position 0, and each later position is the next one or 0 for a new row."""
    follows = (positions[:, 1:] == 0) | (positions.diff() == 1)
    return not positions[:, 0].any() and bool(follows.all())


def _has_padding_before_a_token(is_real: Tensor) -> bool:
    return bool((is_real[:, 1:] & ~is_real[:, :-1]).any())


def _joined_vision_inputs(
    backbone: Any, images: dict[str, Tensor], batch: _HostBatch, positions: Tensor
) -> dict[str, Tensor]:
    """Return those inputs of a vision model that change when the rows are joined: token types, and Qwen's positions.

    The rows stay in order, so the pixels need no change. Qwen's positions add a frame, a line and a column.
    """
    host_inputs = {name: on_host(value) for name, value in images.items() if not name.startswith("pixel_")}
    joined = {}
    for name in images.keys() & TOKEN_TYPES:
        joined[name] = to_device(host_inputs[name][batch.is_real][None], positions.device)

    if hasattr(backbone, "get_rope_index"):
        mask = batch.is_real.long()
        spatial = backbone.get_rope_index(input_ids=batch.input_ids, attention_mask=mask, **host_inputs)[0]
        spatial = to_device(spatial[:, batch.is_real], positions.device)
        joined["position_ids"] = torch.cat([positions, spatial])[:, None]
    return joined


def _restore_head_outputs(output: Any, call: _Call, context: ContextGroup | None) -> None:
    """Give each of the fused head's per-token results the labels' shape, with zeros for tokens that were not scored.

    Under context parallelism, also merge all ranks' results, and make the loss the mean over all ranks' tokens.
    """
    if context:  # the head's loss is the mean over this rank's tokens, plus any router's loss, which must stay
        output.loss = output.loss - _mean_loss(output)

    for name in _PER_TOKEN_OUTPUTS:
        values = getattr(output, name)
        if values is None:
            continue
        shape = call.labels_shape
        spread = values.new_zeros(math.prod(shape)).index_copy(0, call.label_indices, values[0]).view(shape)
        if context:
            spread = context.summed(spread)
        setattr(output, name, spread)

    if context:
        output.loss = output.loss + _mean_loss(output)


def _mean_loss(output: Any) -> Tensor:
    """Return the mean negative log-probability of the tokens that carry loss, from the fused head's output."""
    return -output.log_probs.sum() / output.label_mask.sum().clamp(min=1)
