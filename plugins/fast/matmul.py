"""Matmuls by whichever of torch's routines is fastest on the device."""

from __future__ import annotations

import torch
from torch import Tensor

from recipes.system.cpu import this_cpu

_THIN = 128  # with a side shorter than this, a call of oneDNN costs more than it saves


def matmul(x: Tensor, y: Tensor) -> Tensor:
    if _is_torchs_fastest(x, y):
        return x @ y
    if x.dtype != torch.float32:  # torch's own emulation of 16 bits takes three to ten times as long
        return matmul(x.float(), y.float()).to(x.dtype)
    return torch.ops.mkldnn._linear_pointwise(x, y.T, None, "none", [], "")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None and _is_torchs_fastest(x, weight):
        return torch.addmm(bias.to(x.dtype), x, weight.T)
    return matmul(x, weight.T) if bias is None else matmul(x, weight.T).add_(bias)


def add_matmul(total: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """In place."""
    return total.addmm_(x, y) if _is_torchs_fastest(x, y) else total.add_(matmul(x, y))


def matmul_into(out: Tensor, x: Tensor, y: Tensor, scale: float) -> None:
    if x.is_cuda:
        out.addmm_(x, y, beta=0, alpha=scale)
    else:
        out.copy_(matmul(x, y).mul_(scale))


def matmul_to_fp32(x: Tensor, y: Tensor) -> Tensor:
    """For the gradient of a weight that is kept in fp32, which would otherwise be rounded and then cast."""
    return torch.mm(x, y, out_dtype=torch.float32) if x.is_cuda and x.dtype != torch.float32 else matmul(x, y).float()


def _is_torchs_fastest(x: Tensor, y: Tensor) -> bool:
    if not x.is_cpu:
        return True
    if x.dtype == torch.float32:
        return not this_cpu().prefers_onednn or min(y.shape) < _THIN or not x.is_contiguous()
    return x.dtype == torch.bfloat16 and this_cpu().has_bf16
