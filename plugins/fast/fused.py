"""Norms with their residuals, rotary embedding and gated activations through the Triton kernels.

Each wrapper here takes the place of a module's `forward`, and calls the `original` while `Part.KERNELS` is off.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from plugins.fast.parts import DoesNotApply, Part, Parts, kernels
from plugins.fast.recognition import NormSettings, gates_by_gelu, is_pre_norm_layer, norm_settings, rotates_halves
from recipes.compat.models import wrap_forward
from recipes.compat.patching import replacing_rotary, rotary_of
from recipes.models.towers import text_modules


def fuse_elementwise(model: nn.Module, parts_on: Parts) -> None:
    """Wrap each of the text model's modules for which there is a Triton kernel."""
    if importlib.util.find_spec("triton") is None:
        raise DoesNotApply("Triton is not installed")
    for module in text_modules(model):
        _wrap_if_recognized(module, parts_on)


def _wrap_if_recognized(module: nn.Module, parts_on: Parts) -> None:
    """Wrap the module if it is an RMS norm, a gated MLP, a pre-norm decoder layer, or rotary attention."""
    settings = norm_settings(module)
    if settings:
        wrap_forward(module, _norm, parts_on, module, settings)
        return

    is_gelu = gates_by_gelu(module)
    if is_gelu is not None:
        wrap_forward(module, _mlp, parts_on, module, is_gelu)
    elif is_pre_norm_layer(module) and gates_by_gelu(module.mlp) is not None:
        both_settings = [norm_settings(module.input_layernorm), norm_settings(module.post_attention_layernorm)]
        if all(both_settings):
            wrap_forward(module, _decoder_layer, parts_on, module, both_settings)
    elif type(module).__name__.endswith("Attention"):
        rotary = rotary_of(module)
        if rotary and rotates_halves(rotary):
            wrap_forward(module, _attention, parts_on, module, rotary)


def _norm(
    original: Callable[..., Tensor], parts_on: Parts, module: nn.Module, settings: NormSettings, x: Tensor
) -> Tensor:
    """Run an RMS norm with the Triton kernel."""
    if Part.KERNELS not in parts_on:
        return original(x)
    _, normed = _AddAndNorm.apply(x, None, module.weight, *settings)
    return normed


def _decoder_layer(
    original: Callable[..., Tensor],
    parts_on: Parts,
    layer: nn.Module,
    settings: list[NormSettings],
    *inputs: Any,
    **named: Any,
) -> Tensor:
    """Run a pre-norm decoder layer with fused residuals and norms, under checkpointing if the layer has that on."""
    if Part.KERNELS not in parts_on or len(inputs) != 1 or named.get("use_cache"):
        return original(*inputs, **named)

    compute = functools.partial(_layer_with_fused_norms, layer, settings, **named)
    if getattr(layer, "gradient_checkpointing", False) and layer.training and torch.is_grad_enabled():
        return layer._gradient_checkpointing_func(compute, *inputs)  # as `original` would
    return compute(inputs[0])


def _layer_with_fused_norms(layer: nn.Module, settings: list[NormSettings], x: Tensor, /, **named: Any) -> Tensor:
    """Compute `x += attention(norm(x)); x += mlp(norm(x))`, with the first addition inside the second norm's kernel."""
    before_attention, before_mlp = settings
    x, normed = _AddAndNorm.apply(x, None, layer.input_layernorm.weight, *before_attention)
    attended = layer.self_attn(hidden_states=normed, **named)[0]
    x, normed = _AddAndNorm.apply(x, attended, layer.post_attention_layernorm.weight, *before_mlp)
    del attended
    return x + layer.mlp(normed)


def _mlp(original: Callable[..., Tensor], parts_on: Parts, module: nn.Module, is_gelu: bool, x: Tensor) -> Tensor:
    """Run a gated MLP, with its activation and its product in one Triton kernel."""
    if Part.KERNELS not in parts_on:
        return original(x)
    gated = _Gate.apply(_as_matrix(module.gate_proj(x)), _as_matrix(module.up_proj(x)), is_gelu)
    return module.down_proj(gated.unflatten(0, x.shape[:-1]))


def _attention(
    original: Callable[..., Any], parts_on: Parts, module: nn.Module, rotary: Any, *inputs: Any, **named: Any
) -> Any:
    """Run an attention module's own forward, with the Triton kernel in place of its family's `rotary` function."""
    if Part.KERNELS in parts_on:
        rotary = functools.partial(_rotary, rotary)
    with replacing_rotary(module, rotary):
        return original(*inputs, **named)


def _rotary(original: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any) -> Any:
    """Return the queries and keys with rotary embedding applied by the Triton kernel.

    A call with further arguments, or one that rotates only a part of each head, goes to the `original` function.
    """
    if more or named or cos.shape[1:] != query.shape[2:]:
        return original(query, key, cos, sin, *more, **named)

    cos = cos.expand(len(query), -1, -1).contiguous()
    sin = sin.expand(len(query), -1, -1).contiguous()
    # transformers has the heads before the tokens, and the kernel the tokens before the heads.
    query = _Rotate.apply(query.transpose(1, 2), cos, sin).transpose(1, 2)
    key = _Rotate.apply(key.transpose(1, 2), cos, sin).transpose(1, 2)
    return query, key


def _as_matrix(x: Tensor) -> Tensor:
    """Return `x` as a contiguous matrix with a row for each token."""
    return x.reshape(-1, x.shape[-1]).contiguous()


class _AddAndNorm(torch.autograd.Function):
    """A residual addition and an RMS norm in one kernel.

    If the residual stream goes on from the returned sum, the backward kernel adds that stream's gradient for free.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, offset: int) -> Any:
        """Return `x + addend`, or `x` if there is no addend, and the RMS norm of that sum."""
        rows = _as_matrix(x)
        if addend is not None:
            addend = _as_matrix(addend)
        total, normed, inverse_rms = kernels().norm(rows, addend, weight, eps, offset)

        ctx.save_for_backward(total, weight, inverse_rms)
        ctx.set_materialize_grads(False)
        ctx.offset = offset
        return total.view(x.shape), normed.view(x.shape)

    @staticmethod
    def backward(ctx: Any, d_total: Tensor | None, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `x`, of the addend and of the norm's weight, given those of the sum and its norm."""
        total, weight, inverse_rms = ctx.saved_tensors
        _, needs_d_addend, needs_d_weight, *_ = ctx.needs_input_grad
        shape = d_normed.shape
        d_normed = _as_matrix(d_normed)
        if d_total is not None:
            d_total = _as_matrix(d_total)

        dx = kernels().norm_back(total, weight, d_normed, d_total, inverse_rms, ctx.offset).view(shape)
        d_addend = dx if needs_d_addend else None
        d_weight = None
        if needs_d_weight:
            d_weight = (total * inverse_rms[:, None] * d_normed).sum(0)
        return dx, d_addend, d_weight, None, None


class _Rotate(torch.autograd.Function):
    """Rotary embedding of queries or keys in the shape (batch, tokens, heads, head size)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return kernels().rotate(x, cos, sin, back=False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """Return the input's gradient, which is the output's gradient rotated back."""
        cos, sin = ctx.saved_tensors
        return kernels().rotate(dy, cos, sin, back=True), None, None


class _Gate(torch.autograd.Function):
    """The middle of a gated MLP, in one kernel for each pass."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
        """Return `activation(gate) * up`, where the activation is GELU or SiLU."""
        ctx.save_for_backward(gate, up)
        ctx.is_gelu = is_gelu
        gated = torch.empty_like(gate)
        kernels().gate(gate, up, is_gelu, gated)
        return gated

    @staticmethod
    def backward(ctx: Any, d_gated: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `gate` and `up`."""
        gate, up = ctx.saved_tensors  # a checkpointed layer lets them be read only once
        d_gate = torch.empty_like(gate)
        d_up = torch.empty_like(up)
        scratch = d_gated.clone(memory_format=torch.contiguous_format)  # the kernel overwrites it
        kernels().gate(gate, up, ctx.is_gelu, scratch, (d_gate, d_up))
        return d_gate, d_up, None
