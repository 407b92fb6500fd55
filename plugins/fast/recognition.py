"""Tells what layers, norms, rotary embeddings and MLPs compute by trying them, so no list of families is kept."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def activate(x: Tensor, is_gelu: bool) -> Tensor:
    return functional.gelu(x, approximate="tanh") if is_gelu else functional.silu(x)


def gates_by_gelu(module: nn.Module) -> bool | None:
    """For `down(act(gate(x)) * up(x))`, whether `act` is GELU rather than SiLU. None for any other module."""
    if set(module._modules) != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return None
    stand_in, x = _shallow_copy(module), _values(1, 4, 16)
    stand_in._modules = dict(module._modules, gate_proj=torch.neg, up_proj=torch.cos, down_proj=torch.asinh)
    computed = _tried(type(module).forward, stand_in, x)
    return next((gelu for gelu in (False, True) if _same(computed, (activate(-x, gelu) * x.cos()).asinh())), None)


def norm_settings(module: nn.Module) -> tuple[float, int] | None:
    """For an RMS norm, its epsilon and what it adds to its weight: Gemma's adds 1. None for any other module."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or eps is None or list(module._parameters) != ["weight"]:
        return None
    stand_in, x, weight = _shallow_copy(module), _values(1, 4, 16), _values(16)
    stand_in._parameters = {"weight": weight}
    computed = _tried(type(module).forward, stand_in, x)
    return next(
        ((eps, one) for one in (0, 1) if _same(computed, functional.rms_norm(x, [16], weight + one, eps))), None
    )


def rotates_halves(apply_rotary: Callable[..., Any]) -> bool:
    x, cos, sin = _values(1, 2, 3, 8), _values(1, 3, 8).cos(), _values(1, 3, 8).sin()
    computed = _tried(lambda: torch.stack(apply_rotary(x, 2 * x, cos, sin)))
    rotated = x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin
    return _same(computed, torch.stack([rotated, 2 * rotated]))


def is_pre_norm_layer(module: nn.Module) -> bool:
    """Whether it is `x += attention(norm(x), **its_other_arguments); x += mlp(norm(x))`."""
    if set(module._modules) != {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}:
        return False
    parameters = list(inspect.signature(type(module).forward).parameters.values())[2:]
    named = {one.name: object() for one in parameters if one.kind != one.VAR_KEYWORD} | {"another": object()}

    def attention(hidden_states: Tensor, **passed_on: Any) -> tuple[Tensor, None] | None:
        return (hidden_states.sin(), None) if passed_on == named else None

    stand_in, x = _shallow_copy(module), _values(1, 4, 16)
    norms = {"input_layernorm": torch.neg, "post_attention_layernorm": torch.cos}
    stand_in._modules = norms | {"self_attn": attention, "mlp": torch.exp}
    middle = x + (-x).sin()
    return _same(_tried(lambda: type(module).forward(stand_in, x, **named)), middle + middle.cos().exp())


def _shallow_copy(module: nn.Module) -> Any:
    """`copy.copy` would call the constructor of a module that FSDP has sharded."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    return copy


def _values(*shape: int) -> Tensor:
    """Wide enough to meet a clamp."""
    return 8 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _tried(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception:  # it takes other arguments or shapes, so it is something else
        return None


def _same(computed: Any, expected: Tensor) -> bool:
    is_alike = isinstance(computed, Tensor) and computed.shape == expected.shape
    return is_alike and torch.allclose(computed, expected, rtol=1e-5, atol=1e-5)
