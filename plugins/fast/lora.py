"""A LoRA layer as one autograd function, which adds the adapter's result in place and keeps only its input.

In a gated MLP, the last layer takes the gate and the values instead, and gates them again for the backward pass. That
spares a fifth of what a decoder layer keeps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from plugins.fast.frozen import Frozen, is_frozen_linear
from plugins.fast.fused import kernels
from plugins.fast.parts import DoesNotApply, Part, Parts
from plugins.fast.recognition import activate, gates_by_gelu


def fuse_lora(model: nn.Module, on: Parts, dtype: torch.dtype) -> None:
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    plain = [layer for layer in layers if not layer.lora_variant and not any(layer.lora_bias.values())]
    fused = {layer: FusedLora(layer, on, dtype) for layer in plain if is_frozen_linear(layer.base_layer)}
    if not fused:
        raise DoesNotApply("it serves plain LoRA over frozen linear layers, in NF4 or unquantized")
    for layer, forward in fused.items():
        layer.forward = forward
    for module in model.modules():
        if (is_gelu := gates_by_gelu(module)) is not None and module.down_proj in fused:
            module.forward = functools.partial(_mlp, module.forward, module, fused[module.down_proj], is_gelu)


class FusedLora:
    def __init__(self, layer: LoraLayer, on: Parts, dtype: torch.dtype) -> None:
        self._layer, self._usual, self._dtype = layer, layer.forward, dtype
        self.on, self.frozen = on, Frozen(layer.base_layer, on)

    @property
    def applies(self) -> bool:
        return Part.LORA in self.on and not self._layer.merged and len(self._layer.active_adapters) <= 1

    def __call__(self, x: Tensor, *more: Any, **named: Any) -> Tensor:
        return self.project(x) if self.applies and not (more or named) else self._usual(x, *more, **named)

    def project(self, x: Tensor, up: Tensor | None = None, is_gelu: bool = False) -> Tensor:
        layer, a, b, scale, dropout = self._layer, None, None, 0.0, 0.0
        name = next(iter(layer.active_adapters), None)
        if not layer.disable_adapters and name in layer.lora_A:
            a, b, scale = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
            dropout = getattr(layer.lora_dropout[name], "p", 0.0) if layer.lora_dropout[name].training else 0.0
        rows = (None if t is None else t.reshape(-1, t.shape[-1]).to(self._dtype).contiguous() for t in (x, up))
        with torch.autocast(x.device.type, enabled=False):
            return _Project.apply(*rows, a, b, self, scale, dropout, is_gelu).view(*x.shape[:-1], -1)


def _mlp(usual: Callable[[Tensor], Tensor], mlp: nn.Module, down: FusedLora, is_gelu: bool, x: Tensor) -> Tensor:
    return down.project(mlp.gate_proj(x), mlp.up_proj(x), is_gelu) if down.applies else usual(x)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        layer: FusedLora,
        scale: float,
        dropout: float,
        is_gelu: bool,
    ) -> Tensor:
        inputs = x if up is None else _gated(x, up, is_gelu, layer.on)
        y, narrow, kept = layer.frozen.forward(inputs), None, None
        if a is not None and b is not None:
            a, b = a.to(x.dtype), b.to(x.dtype)
            if dropout:
                inputs, kept = torch.native_dropout(inputs, dropout, True)
            narrow = inputs @ a.T
            y.addmm_(narrow, b.T, alpha=scale)
        ctx.save_for_backward(x, up, a, b, narrow, kept)
        ctx.settings = layer, scale, dropout, is_gelu
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, up, a, b, narrow, kept), (layer, scale, dropout, is_gelu) = ctx.saved_tensors, ctx.settings
        dy, inputs = dy.contiguous(), x
        dx = layer.frozen.backward(dy) if ctx.needs_input_grad[0] or up is not None else None
        d_up = da = db = None
        if a is not None:
            d_narrow, db = (dy @ b).mul_(scale / (1 - dropout)), dy.T @ (narrow * scale)
            if dx is not None:
                dx = dx.addmm_(d_narrow, a) if kept is None else dx.addcmul_(d_narrow @ a, kept)
        if up is not None:
            inputs, dx, d_up = _gated_back(x, up, dx, is_gelu, layer.on)
        if a is not None:
            da = d_narrow.T @ (inputs if kept is None else inputs * kept)
        return dx, d_up, da, db, None, None, None, None


def _gated(gate: Tensor, up: Tensor, is_gelu: bool, on: Parts) -> Tensor:
    return kernels().gate(gate, up, is_gelu)[0] if Part.KERNELS in on else activate(gate, is_gelu).mul_(up)


def _gated_back(gate: Tensor, up: Tensor, d_gated: Tensor, is_gelu: bool, on: Parts) -> tuple[Tensor, Tensor, Tensor]:
    """The gated values again, and the gradients of the gate and of `up`. It overwrites `d_gated`."""
    if Part.KERNELS in on:
        gated, d_up = kernels().gate(gate, up, is_gelu, d_gated)
        return gated, d_gated, d_up
    active = activate(gate, is_gelu)
    d_up, d_active = d_gated * active, d_gated.mul_(up)
    if is_gelu:
        return active.mul_(up), torch.ops.aten.gelu_backward(d_active, gate, approximate="tanh"), d_up
    return active.mul_(up), torch.ops.aten.silu_backward(d_active, gate), d_up
