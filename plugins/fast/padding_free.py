"""Hooks that take a batch's padding out on its way into the model, and give the results its shape again.

TRL's collators and losses see only the batches that they know. Its fused head gets only the states that predict a
token. All that decides the layout is read on the host, so nothing here waits for a GPU.
"""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from plugins.fast.attention import needs_no_mask
from plugins.fast.context import Context
from plugins.fast.head import cpu_head
from plugins.fast.parts import Part, Parts
from plugins.fast.varlen import ROW_MARKS, Varlen
from recipes.compat.models import causal_model
from recipes.compat.patching import replacing_head
from recipes.core.run import NO_LOSS
from recipes.images.vision import IMAGE_INPUTS, TOKEN_TYPES
from recipes.system.transfer import on_host, to_device

_OF_THE_BATCH = {"input_ids", "attention_mask", "position_ids", "labels", *ROW_MARKS}
_HARMLESS = {"use_cache", "fused_lm_head", "output_router_logits"}
_PER_TOKEN = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "label_mask")


@dataclass(frozen=True)
class _Call:
    places: Tensor  # in the joined sequence: of the states that the fused head needs, or else of every token
    # For the fused head: where its results go among the labels' values, and the labels' shape.
    slots: Tensor | None = None
    shape: tuple[int, ...] = ()


class PaddingFree:
    def __init__(
        self, model: Any, on: Parts, max_positions: int | None, context: Context | None, *, has_mixers: bool
    ) -> None:
        self._on, self._max_positions, self._context, self._has_mixers = on, max_positions, context, has_mixers
        self._call: _Call | None = None
        self._for_the_call = ExitStack()
        model.register_forward_pre_hook(self._join, with_kwargs=True)
        model.register_forward_hook(self._restore, always_call=True)
        backbone_of(model).register_forward_hook(self._select)

    @property
    def _splitting(self) -> Context | None:
        return self._context if Part.CONTEXT in self._on else None

    def _join(self, model: Any, arguments: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        inputs = dict(zip(["input_ids"], arguments, strict=False)) | inputs
        if Part.PADDING_FREE not in self._on or arguments[1:] or (rows := _rows(inputs)) is None:
            return None
        device, layout = inputs["input_ids"].device, Varlen(*rows, shares=Part.SHARED in self._on)
        joined = {name: inputs[name] for name in _HARMLESS & inputs.keys()}
        joined |= {name: layout.on(device, name) for name in ("input_ids", "position_ids")}
        if images := {name: value for name, value in inputs.items() if name.startswith(IMAGE_INPUTS)}:
            joined |= images | _for_joined_rows(backbone_of(model), images, rows[0], rows[2], joined["position_ids"])
        if context := self._splitting:
            joined |= {name: context.part_of(joined[name]) for name in ("input_ids", "position_ids")}
            joined["context"] = context
        if Part.ATTENTION in self._on:
            joined |= {"varlen": layout, "attention_kernel": self._attention_kernel}
            # Without a mask, transformers would read the positions back to see where rows begin.
            joined["attention_mask"] = torch.ones_like(joined["input_ids"], dtype=torch.bool)
        elif layout.size > (self._max_positions or layout.size):  # GPT-Neo takes no more, even as several rows
            return None
        else:
            joined |= layout.marks(device)
        if self._has_mixers:
            joined["rows"] = layout

        if inputs.get("fused_lm_head"):
            labels = inputs["labels"][:, 1:]
            # On a GPU the head itself leaves out the tokens without loss.
            is_scored = rows[2][:, 1:] if labels.is_cuda else labels.cpu() != NO_LOSS
            places, own = layout.places[:, :-1], context.own(layout.size) if context else range(layout.size)
            is_scored = is_scored & (places >= own.start) & (places < own.stop)
            slots = to_device(is_scored.flatten().nonzero()[:, 0], device)
            joined["shift_labels"] = labels.flatten().index_select(0, slots)[None]
            self._call = _Call(to_device(places[is_scored] - own.start, device), slots, labels.shape)
            if labels.is_cpu:
                self._for_the_call.enter_context(replacing_head(cpu_head))
        else:
            self._call = _Call(to_device(layout.places, device))
        needs_no_mask.set(Part.ATTENTION in self._on)
        return (), joined

    @property
    def _attention_kernel(self) -> Part | None:
        """The one that takes all rows at once, if there is one."""
        return next((part for part in (Part.FLASH, Part.EFFICIENT) if part in self._on), None)

    def _select(self, backbone: Any, arguments: Any, output: Any) -> None:
        if self._call and self._call.slots is not None:
            states = output.last_hidden_state
            output.last_hidden_state = states.index_select(1, self._call.places.to(states.device))

    def _restore(self, model: Any, arguments: Any, output: Any) -> None:
        done, self._call = self._call, None
        needs_no_mask.set(False)
        self._for_the_call.close()
        if done is None or output is None:
            return
        context = self._splitting
        if done.slots is None:
            output.logits = (context.joined(output.logits) if context else output.logits)[0][done.places]
            return
        if context:  # the head's own is the mean over this rank's tokens, plus any router's loss
            output.loss = output.loss - _mean_loss(output)
        for name in _PER_TOKEN:
            if (values := getattr(output, name)) is not None:
                spread = values.new_zeros(math.prod(done.shape)).index_copy(0, done.slots, values[0]).view(done.shape)
                setattr(output, name, context.summed(spread) if context else spread)
        if context:
            output.loss = output.loss + _mean_loss(output)


def _for_joined_rows(
    backbone: Any, images: dict[str, Tensor], ids: Tensor, is_real: Tensor, positions: Tensor
) -> dict[str, Tensor]:
    """The rows stay in order, so the pixels need no change. Qwen's positions add a frame, a line and a column."""
    on_the_host = {name: on_host(value) for name, value in images.items() if not name.startswith("pixel_")}
    joined = {
        name: to_device(on_the_host[name][is_real][None], positions.device) for name in images.keys() & TOKEN_TYPES
    }
    if hasattr(backbone, "get_rope_index"):
        spatial = backbone.get_rope_index(input_ids=ids, attention_mask=is_real.long(), **on_the_host)[0]
        joined["position_ids"] = torch.cat([positions, to_device(spatial[:, is_real], positions.device)])[:, None]
    return joined


def _mean_loss(output: Any) -> Tensor:
    return -output.log_probs.sum() / output.label_mask.sum().clamp(min=1)


def backbone_of(model: Any) -> Any:
    return causal_model(model).base_model


def decoder_layers(model: Any) -> list[torch.nn.Module]:
    """Empty for a model that does not mark them."""
    modules = backbone_of(model).get_decoder().modules()
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def _rows(inputs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor] | None:
    """The tokens, where rows start and which are not padding; or None for any call but a collator's plain batch."""
    is_plain = inputs.get("fused_lm_head") or (inputs.get("use_cache") is False and "labels" not in inputs)
    is_known = all(name.startswith(IMAGE_INPUTS) for name in inputs.keys() - _OF_THE_BATCH - _HARMLESS)
    if not (is_plain and is_known and "input_ids" in inputs):
        return None
    ids, mask, positions = (inputs.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
    assert ids is not None
    if positions is None:
        positions = torch.arange(ids.shape[1]).expand(ids.shape)
    positions = on_host(positions)
    is_real = torch.ones(ids.shape, dtype=torch.bool) if mask is None else on_host(mask).bool()
    if not positions.shape == is_real.shape == ids.shape:
        return None
    goes_on = (positions[:, 1:] == 0) | (positions.diff() == 1)
    if positions[:, 0].any() or not goes_on.all() or (is_real[:, 1:] & ~is_real[:, :-1]).any():
        return None
    return on_host(ids), positions == 0, is_real
