"""Norms, rotary embedding and gated activations through the Triton kernels."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from plugins.fast.parts import DoesNotApply, Part, Parts
from plugins.fast.recognition import gates_by_gelu, norm_settings, rotates_halves

_ROTARY = "apply_rotary_pos_emb"


def fuse_elementwise(model: nn.Module, on: Parts) -> None:
    if importlib.util.find_spec("triton") is None:
        raise DoesNotApply("Triton is not installed")
    for module in model.modules():
        if settings := norm_settings(module):
            module.forward = functools.partial(_norm, on, module.forward, module, *settings)
        elif (is_gelu := gates_by_gelu(module)) is not None:
            module.forward = functools.partial(_mlp, on, module.forward, module, is_gelu)
        elif type(module).__name__.endswith("Attention"):
            code = vars(sys.modules[type(module).__module__])
            if _ROTARY in code and rotates_halves(code[_ROTARY]):
                module.forward = functools.partial(_attend, on, module.forward, code)


def kernels() -> Any:
    return importlib.import_module("plugins.fast.kernels")


def _norm(on: Parts, usual: Callable[..., Tensor], module: nn.Module, eps: float, offset: int, x: Tensor) -> Tensor:
    if Part.KERNELS not in on:
        return usual(x)
    x = x.to(module.weight.device)  # as the hook of a split model would, which is part of the usual call
    return _Norm.apply(x.reshape(-1, x.shape[-1]).contiguous(), module.weight, eps, offset).view(x.shape)


def _mlp(on: Parts, usual: Callable[..., Tensor], module: nn.Module, is_gelu: bool, x: Tensor) -> Tensor:
    if Part.KERNELS not in on:
        return usual(x)
    return module.down_proj(_Gate.apply(module.gate_proj(x).contiguous(), module.up_proj(x).contiguous(), is_gelu))


def _attend(on: Parts, usual: Callable[..., Any], code: dict[str, Any], *arguments: Any, **named: Any) -> Any:
    """The rotary embedding is a function of the family's module, so it is replaced only for the length of this call."""
    rotary = code[_ROTARY]
    code[_ROTARY] = functools.partial(_rotary, rotary) if Part.KERNELS in on else rotary
    try:
        return usual(*arguments, **named)
    finally:
        code[_ROTARY] = rotary


def _rotary(usual: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any) -> Any:
    if more or named or cos.shape[1:] != query.shape[2:]:
        return usual(query, key, cos, sin, *more, **named)
    cos, sin = (angles.expand(len(query), -1, -1).contiguous() for angles in (cos, sin))
    return tuple(_Rotate.apply(states.transpose(1, 2), cos, sin).transpose(1, 2) for states in (query, key))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: int) -> Tensor:
        y, inverse = kernels().norm(x, weight, eps, offset)
        ctx.save_for_backward(x, weight, inverse)
        ctx.offset = offset
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse = ctx.saved_tensors
        d_weight = (x * inverse[:, None] * dy).sum(0) if ctx.needs_input_grad[1] else None
        return kernels().norm_back(x, weight, dy.contiguous(), inverse, ctx.offset), d_weight, None, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return kernels().rotate(x.contiguous(), cos, sin, back=False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return kernels().rotate(dy.contiguous(), *ctx.saved_tensors, back=True), None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.is_gelu = is_gelu
        return kernels().gate(gate, up, is_gelu)[0]

    @staticmethod
    def backward(ctx: Any, d_gated: Tensor) -> tuple[Tensor | None, ...]:
        d_gate = d_gated.clone(memory_format=torch.contiguous_format)
        return d_gate, kernels().gate(*ctx.saved_tensors, ctx.is_gelu, d_gate)[1], None
