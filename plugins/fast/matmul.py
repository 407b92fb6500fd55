"""Matmuls by whichever of torch's routines is fastest on the device."""

from __future__ import annotations

import torch
from torch import Tensor

from recipes.system.cpu import this_cpu

_LEAST_ONEDNN_SIDE = 128  # for a matrix with a shorter side, a call of oneDNN costs more than it saves


def matmul(x: Tensor, y: Tensor) -> Tensor:
    """Return `x @ y`. On a CPU where that is faster, compute it with oneDNN, or in fp32 instead of 16 bits."""
    if _default_is_fastest(x, y):
        return x @ y
    if x.dtype != torch.float32:  # torch's own emulation of 16 bits takes three to ten times as long
        return matmul(x.float(), y.float()).to(x.dtype)
    return torch.ops.mkldnn._linear_pointwise(x, y.T, None, "none", [], "")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x @ weight.T + bias`."""
    if bias is None:
        return matmul(x, weight.T)
    if _default_is_fastest(x, weight):
        return torch.addmm(bias.to(x.dtype), x, weight.T)
    return matmul(x, weight.T).add_(bias)


def add_matmul(total: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Add `x @ y` to `total` in place, and return `total`."""
    if _default_is_fastest(x, y):
        return total.addmm_(x, y)
    return total.add_(matmul(x, y))


def matmul_into(out: Tensor, x: Tensor, y: Tensor, scale: float) -> None:
    """Overwrite `out` with `scale * x @ y`."""
    if x.is_cuda:
        out.addmm_(x, y, beta=0, alpha=scale)
    else:
        out.copy_(matmul(x, y).mul_(scale))


def matmul_to_fp32(x: Tensor, y: Tensor) -> Tensor:
    """Return `x @ y` in fp32, for the gradient of an fp32 weight. A GPU does not round it to 16 bits on the way."""
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, y, out_dtype=torch.float32)
    return matmul(x, y).float()


def _default_is_fastest(x: Tensor, y: Tensor) -> bool:
    """Return whether torch's plain matmul is the fastest way to multiply these matrices on their device."""
    if not x.is_cpu:
        return True
    if x.dtype == torch.float32:
        return not this_cpu().prefers_onednn or min(y.shape) < _LEAST_ONEDNN_SIDE or not x.is_contiguous()
    return x.dtype == torch.bfloat16 and this_cpu().has_bf16
