"""LoRA layers as autograd functions that keep only their input. Those that read the same input are one function.

So is a whole gated MLP, which keeps the gate and the values, and gates them again for the backward pass. That spares a
fifth of what a decoder layer keeps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from plugins.fast.frozen import Frozen, Operand, is_frozen_linear, shape_of
from plugins.fast.parts import DoesNotApply, Part, Parts, kernels
from plugins.fast.projection import Adapter, Projection
from plugins.fast.recognition import activate, gates_by_gelu
from recipes.compat.models import wrap_forward
from recipes.models.towers import text_modules

_QKV = ("q_proj", "k_proj", "v_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")


def fuse_lora(model: nn.Module, on: Parts, dtype: torch.dtype) -> None:
    layers = fusable_layers(model)
    if not layers:
        raise DoesNotApply("it serves plain LoRA over frozen linear layers, in NF4 or unquantized")
    groups = {layer: _Group([layer], on, dtype) for layer in layers}
    for module in text_modules(model):
        if (qkv := _members(module, _QKV)) and _are_alike(qkv):
            groups |= dict.fromkeys(qkv, group := _Group(qkv, on, dtype))
            module.register_forward_hook(group.forget, always_call=True)
        elif (mlp := _members(module, _MLP)) and _are_alike(mlp[:2]) and (gelu := gates_by_gelu(module)) is not None:
            wrap_forward(module, _mlp, _Group(mlp[:2], on, dtype), _Group(mlp[2:], on, dtype), gelu)
    for layer, group in groups.items():
        wrap_forward(layer, group.call, layer)


def fusable_layers(model: nn.Module) -> list[LoraLayer]:
    return [module for module in text_modules(model) if isinstance(module, LoraLayer) and _is_fusable(module)]


def _is_fusable(layer: nn.Module) -> bool:
    is_plain = not isinstance(layer, LoraLayer) or not (layer.lora_variant or any(layer.lora_bias.values()))
    return is_plain and is_frozen_linear(_base(layer))


def _base(layer: nn.Module) -> nn.Module:
    return layer.base_layer if isinstance(layer, LoraLayer) else layer


def _members(module: nn.Module, names: Sequence[str]) -> list[nn.Module] | None:
    """The layers of these names, if all can be fused and any has an adapter."""
    layers = [module._modules.get(name) for name in names]
    are_fusable = all(layer is not None and _is_fusable(layer) for layer in layers)
    return layers if are_fusable and any(isinstance(layer, LoraLayer) for layer in layers) else None


def _are_alike(layers: Sequence[nn.Module]) -> bool:
    return len({(shape_of(layer)[1], layer.bias is None) for layer in map(_base, layers)}) == 1


class _Group:
    """Layers that a model calls on one input. The first call computes all, and the others collect their results."""

    def __init__(self, layers: Sequence[nn.Module], on: Parts, dtype: torch.dtype) -> None:
        self._layers, self.on, self.dtype = layers, on, dtype
        self._frozen = Frozen([_base(layer) for layer in layers], on)
        self._waiting: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # a result, after the input that it is for

    @property
    def applies(self) -> bool:
        adapted = (layer for layer in self._layers if isinstance(layer, LoraLayer))
        return Part.LORA in self.on and not any(layer.merged or len(layer.active_adapters) > 1 for layer in adapted)

    def projection(self, x: Tensor) -> Projection:
        decodes = x.dim() == 3 and x.shape[1] == 1 and not torch.is_grad_enabled()  # `generate`, after the prompts
        return Projection(self._frozen, [_adapter(layer) for layer in self._layers], decodes=decodes)

    def call(self, usual: Callable[..., Tensor], layer: nn.Module, x: Tensor, *more: Any, **named: Any) -> Tensor:
        if more or named or not self.applies:
            return usual(x, *more, **named)
        if layer not in self._waiting or self._waiting[layer][0] is not x:
            projection = self.projection(x)
            with torch.autocast(x.device.type, enabled=False):
                ys = _Project.apply(_rows(x, self.dtype), projection, *projection.weights)
            self._waiting = {one: (x, y) for one, y in zip(self._layers, ys, strict=True)}
        return self._waiting.pop(layer)[1].unflatten(0, x.shape[:-1])

    def forget(self, *_: Any) -> None:
        self._waiting.clear()


def _adapter(layer: nn.Module) -> Adapter | None:
    if not isinstance(layer, LoraLayer) or layer.disable_adapters:
        return None
    if (name := next(iter(layer.active_adapters), None)) not in layer.lora_A:
        return None
    dropout = getattr(layer.lora_dropout[name], "p", 0.0) if layer.lora_dropout[name].training else 0.0
    return Adapter(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name], dropout)


def _mlp(usual: Callable[[Tensor], Tensor], gate_up: _Group, down: _Group, is_gelu: bool, x: Tensor) -> Tensor:
    if not (gate_up.applies and down.applies):
        return usual(x)
    first, last, has_kernels = gate_up.projection(x), down.projection(x), Part.KERNELS in down.on
    with torch.autocast(x.device.type, enabled=False):
        y = _Mlp.apply(_rows(x, down.dtype), first, last, is_gelu, has_kernels, *first.weights, *last.weights)
    return y.unflatten(0, x.shape[:-1])


def _rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.reshape(-1, x.shape[-1]).to(dtype).contiguous()


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Projection, *_weights: Tensor) -> tuple[Tensor, ...]:
        ys, kept = projection.forward(Operand([x]))
        ctx.save_for_backward(x, *kept)
        ctx.projection = projection
        return tuple(ys)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        (x, *kept), dy = ctx.saved_tensors, Operand([dy.contiguous() for dy in dys])
        dx, of_weights = ctx.projection.backward(dy, kept, needs_dx=ctx.needs_input_grad[0])
        return dx, None, *of_weights(x)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, first: Projection, last: Projection, is_gelu: bool, has_kernels: bool, *_weights: Tensor
    ) -> Tensor:
        (gate, up), kept_by_first = first.forward(Operand([x]))
        if has_kernels:
            kernels().gate(gate, up, is_gelu, *(gated := last.empty_input(x)).pieces)
        else:
            gated = Operand([activate(gate, is_gelu).mul_(up)])
        (y,), kept_by_last = last.forward(gated)
        ctx.save_for_backward(x, gate, up, *kept_by_first, *kept_by_last)
        ctx.settings = first, last, is_gelu, has_kernels, len(kept_by_first)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, gate, up, *kept), (first, last, is_gelu, has_kernels, count) = ctx.saved_tensors, ctx.settings
        gated, of_last = last.backward(Operand([dy.contiguous()]), kept[count:])  # as yet, it holds its gradient
        if has_kernels:
            kernels().gate(gate, up, is_gelu, gated, (d_both := first.empty_gradients(x)).pieces)
        else:
            d_both = Operand(_gate_back(gate, up, is_gelu, gated))
        d_last = of_last(gated)
        del gated  # before the largest weight is unpacked
        dx, of_first = first.backward(d_both, kept[:count], needs_dx=ctx.needs_input_grad[0])
        return dx, None, None, None, None, *of_first(x), *d_last


def _gate_back(gate: Tensor, up: Tensor, is_gelu: bool, d_gated: Tensor) -> tuple[Tensor, Tensor]:
    """As the kernel does, it returns the gradients of `gate` and `up`, and leaves the gated values in `d_gated`."""
    back = (
        functools.partial(torch.ops.aten.gelu_backward, approximate="tanh") if is_gelu else torch.ops.aten.silu_backward
    )
    active = activate(gate, is_gelu)
    d_up = d_gated * active
    d_gate = back(d_gated.mul_(up), gate)
    torch.mul(active, up, out=d_gated)
    return d_gate, d_up
