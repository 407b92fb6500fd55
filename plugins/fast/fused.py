"""Norms with their residuals, rotary embedding and gated activations through the Triton kernels."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from plugins.fast.parts import DoesNotApply, Part, Parts, kernels
from plugins.fast.recognition import gates_by_gelu, is_pre_norm_layer, norm_settings, rotates_halves
from recipes.compat.models import wrap_forward
from recipes.compat.patching import replacing_rotary, rotary_of
from recipes.models.towers import text_modules

_Settings = tuple[float, int]


def fuse_elementwise(model: nn.Module, on: Parts) -> None:
    if importlib.util.find_spec("triton") is None:
        raise DoesNotApply("Triton is not installed")
    for module in text_modules(model):
        if settings := norm_settings(module):
            wrap_forward(module, _norm, on, module, settings)
        elif (is_gelu := gates_by_gelu(module)) is not None:
            wrap_forward(module, _mlp, on, module, is_gelu)
        elif is_pre_norm_layer(module) and gates_by_gelu(module.mlp) is not None:
            if all(both := [norm_settings(norm) for norm in (module.input_layernorm, module.post_attention_layernorm)]):
                wrap_forward(module, _layer, on, module, both)
        elif type(module).__name__.endswith("Attention") and (rotary := rotary_of(module)) and rotates_halves(rotary):
            wrap_forward(module, _attend, on, module, rotary)


def _norm(usual: Callable[..., Tensor], on: Parts, module: nn.Module, settings: _Settings, x: Tensor) -> Tensor:
    return _Norm.apply(x, None, module.weight, *settings)[1] if Part.KERNELS in on else usual(x)


def _layer(
    usual: Callable[..., Tensor], on: Parts, layer: nn.Module, settings: list[_Settings], *inputs: Any, **named: Any
) -> Tensor:
    if Part.KERNELS not in on or len(inputs) != 1 or named.get("use_cache"):
        return usual(*inputs, **named)
    compute = functools.partial(_with_residuals, layer, settings, **named)
    if getattr(layer, "gradient_checkpointing", False) and layer.training and torch.is_grad_enabled():
        return layer._gradient_checkpointing_func(compute, *inputs)  # as `usual` would
    return compute(inputs[0])


def _with_residuals(layer: nn.Module, settings: list[_Settings], x: Tensor, /, **named: Any) -> Tensor:
    x, normed = _Norm.apply(x, None, layer.input_layernorm.weight, *settings[0])
    attended = layer.self_attn(hidden_states=normed, **named)[0]
    x, normed = _Norm.apply(x, attended, layer.post_attention_layernorm.weight, *settings[1])
    del attended
    return x + layer.mlp(normed)


def _mlp(usual: Callable[..., Tensor], on: Parts, module: nn.Module, is_gelu: bool, x: Tensor) -> Tensor:
    if Part.KERNELS not in on:
        return usual(x)
    gated = _Gate.apply(_rows(module.gate_proj(x)), _rows(module.up_proj(x)), is_gelu)
    return module.down_proj(gated.unflatten(0, x.shape[:-1]))


def _attend(usual: Callable[..., Any], on: Parts, module: nn.Module, rotary: Any, *inputs: Any, **named: Any) -> Any:
    with replacing_rotary(module, functools.partial(_rotary, rotary) if Part.KERNELS in on else rotary):
        return usual(*inputs, **named)


def _rotary(usual: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any) -> Any:
    if more or named or cos.shape[1:] != query.shape[2:]:
        return usual(query, key, cos, sin, *more, **named)
    cos, sin = (angles.expand(len(query), -1, -1).contiguous() for angles in (cos, sin))
    return tuple(_Rotate.apply(states.transpose(1, 2), cos, sin).transpose(1, 2) for states in (query, key))


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


class _Norm(torch.autograd.Function):
    """Returns `x + addend`, and its norm. A residual that goes on from the first has its gradient added for free."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, offset: int) -> Any:
        total, y, inverse = kernels().norm(_rows(x), None if addend is None else _rows(addend), weight, eps, offset)
        ctx.save_for_backward(total, weight, inverse)
        ctx.set_materialize_grads(False)
        ctx.offset = offset
        return total.view(x.shape), y.view(x.shape)

    @staticmethod
    def backward(ctx: Any, d_total: Tensor | None, dy: Tensor) -> tuple[Tensor | None, ...]:
        (total, weight, inverse), (_, has_addend, trains, *_) = ctx.saved_tensors, ctx.needs_input_grad
        shape, dy, d_total = dy.shape, _rows(dy), None if d_total is None else _rows(d_total)
        dx = kernels().norm_back(total, weight, dy, d_total, inverse, ctx.offset).view(shape)
        return dx, dx if has_addend else None, (total * inverse[:, None] * dy).sum(0) if trains else None, None, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return kernels().rotate(x, cos, sin, back=False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return kernels().rotate(dy, *ctx.saved_tensors, back=True), None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.is_gelu = is_gelu
        kernels().gate(gate, up, is_gelu, gated := torch.empty_like(gate))
        return gated

    @staticmethod
    def backward(ctx: Any, d_gated: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors  # a recomputed layer gives them only once
        gradients = torch.empty_like(gate), torch.empty_like(up)
        scratch = d_gated.clone(memory_format=torch.contiguous_format)
        kernels().gate(gate, up, ctx.is_gelu, scratch, gradients)
        return *gradients, None
