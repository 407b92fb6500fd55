"""Matmuls by whichever of torch's routines is fastest on the device."""

from __future__ import annotations

import torch
from torch import Tensor

from recipes.core.cpu import this_cpu


def matmul(x: Tensor, y: Tensor) -> Tensor:
    if not x.is_cpu or (x.dtype == torch.bfloat16 and this_cpu().has_bf16):
        return x @ y
    if x.dtype != torch.float32:  # torch's own emulation of 16 bits takes three to ten times as long
        return matmul(x.float(), y.float()).to(x.dtype)
    if this_cpu().prefers_onednn:
        return torch.ops.mkldnn._linear_pointwise(x, y.T, None, "none", [], "")
    return x @ y


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return matmul(x, weight.T)
    return matmul(x, weight.T).add_(bias) if x.is_cpu else torch.addmm(bias.to(x.dtype), x, weight.T)


def add_matmul(total: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """In place."""
    return total.add_(matmul(x, y)) if x.is_cpu else total.addmm_(x, y)


def matmul_into(out: Tensor, x: Tensor, y: Tensor, scale: float) -> None:
    if x.is_cpu:
        torch.mul(matmul(x, y), scale, out=out)
    else:
        out.addmm_(x, y, beta=0, alpha=scale)


def matmul_to_fp32(x: Tensor, y: Tensor) -> Tensor:
    """For the gradient of a weight that is kept in fp32, which would otherwise be rounded and then cast."""
    return torch.mm(x, y, out_dtype=torch.float32) if x.is_cuda and x.dtype != torch.float32 else matmul(x, y).float()
