"""Tells what layers, norms, rotary embeddings and MLPs compute by trying them, so no list of families is kept.

A module's `forward` is run on a stand-in, whose children or weights are replaced by known ones. The result is then
compared with the formula.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class NormSettings(NamedTuple):
    """The constants of an RMS norm."""

    eps: float
    offset: int  # what the norm adds to its weight: 1 for Gemma's, and 0 for most others


def activate(x: Tensor, is_gelu: bool) -> Tensor:
    """Return the tanh approximation of GELU of `x`, or else its SiLU."""
    if is_gelu:
        return functional.gelu(x, approximate="tanh")
    return functional.silu(x)


def gates_by_gelu(module: nn.Module) -> bool | None:
    """Recognize a gated MLP, `down(act(gate(x)) * up(x))`.

    Return True if `act` is GELU, False if it is SiLU, and None for any other module.
    """
    if set(module._modules) != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return None

    stand_in = _shallow_copy(module)
    stand_in._modules = dict(module._modules, gate_proj=torch.neg, up_proj=torch.cos, down_proj=torch.asinh)
    x = _test_values(1, 4, 16)
    computed = _result_or_none(type(module).forward, stand_in, x)
    for is_gelu in (False, True):
        if _matches(computed, (activate(-x, is_gelu) * x.cos()).asinh()):
            return is_gelu
    return None


def norm_settings(module: nn.Module) -> NormSettings | None:
    """Return the constants of an RMS norm, or None for any other module."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or eps is None or list(module._parameters) != ["weight"]:
        return None

    weight = _test_values(16)
    stand_in = _shallow_copy(module)
    stand_in._parameters = {"weight": weight}
    x = _test_values(1, 4, 16)
    computed = _result_or_none(type(module).forward, stand_in, x)
    for offset in (0, 1):
        if _matches(computed, functional.rms_norm(x, [16], weight + offset, eps)):
            return NormSettings(eps, offset)
    return None


def rotates_halves(apply_rotary: Callable[..., Any]) -> bool:
    """Return whether a family's rotary function rotates each head's first half with its second, as Llama's does."""
    query = _test_values(1, 2, 3, 8)
    angles = _test_values(1, 3, 8)
    cos = angles.cos()
    sin = angles.sin()
    computed = _result_or_none(lambda: torch.stack(apply_rotary(query, 2 * query, cos, sin)))
    rotated = query * cos + torch.cat([-query[..., 4:], query[..., :4]], -1) * sin
    return _matches(computed, torch.stack([rotated, 2 * rotated]))


def is_pre_norm_layer(module: nn.Module) -> bool:
    """Return whether the module computes `x += attention(norm(x), **its_other_arguments); x += mlp(norm(x))`."""
    if set(module._modules) != {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}:
        return False

    # A marker for each argument after `self` and the hidden states, and for one that the layer does not name.
    parameters = list(inspect.signature(type(module).forward).parameters.values())[2:]
    markers = {parameter.name: object() for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD}
    markers["another"] = object()

    def attention(hidden_states: Tensor, **passed_on: Any) -> tuple[Tensor, None] | None:
        """Stand in for attention, but make the layer fail unless it passed on exactly the arguments that it got."""
        if passed_on != markers:
            return None
        return hidden_states.sin(), None

    stand_in = _shallow_copy(module)
    stand_in._modules = {
        "input_layernorm": torch.neg,
        "post_attention_layernorm": torch.cos,
        "self_attn": attention,
        "mlp": torch.exp,
    }
    x = _test_values(1, 4, 16)
    after_attention = x + (-x).sin()
    computed = _result_or_none(lambda: type(module).forward(stand_in, x, **markers))
    return _matches(computed, after_attention + after_attention.cos().exp())


def _shallow_copy(module: nn.Module) -> Any:
    """Return a shallow copy of a module. `copy.copy` would call the constructor of a module that FSDP has sharded."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    return copy


def _test_values(*shape: int) -> Tensor:
    """Return fixed random values, spread widely enough to reveal a module that clamps its input."""
    return 8 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _result_or_none(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, or None if that raises."""
    try:
        return function(*arguments)
    except Exception:  # the function takes other arguments or shapes, so it is not what we look for
        return None


def _matches(computed: Any, expected: Tensor) -> bool:
    """Return whether `computed` is a tensor with the expected shape and, up to rounding, the expected values."""
    if not isinstance(computed, Tensor) or computed.shape != expected.shape:
        return False
    return torch.allclose(computed, expected, rtol=1e-5, atol=1e-5)
