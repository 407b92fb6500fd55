"""Products with a frozen weight. A 4-bit one is unpacked for each product, and never kept."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from plugins.fast.fused import kernels
from plugins.fast.parts import Part, Parts

_HAS_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_FP8 = torch.float8_e4m3fn
_FP8_MULTIPLE = 16  # of both of a weight's sizes


def is_frozen_linear(layer: nn.Module) -> bool:
    is_linear = type(layer) in (nn.Linear, Conv1D) or type(layer).__name__ == "Linear4bit"
    return is_linear and not any(parameter.requires_grad for parameter in layer.parameters())


class Frozen:
    def __init__(self, layer: nn.Module, on: Parts) -> None:
        self._layer, self._on = layer, on
        self._scales: dict[bool, Tensor] = {}  # of the weight's rows and of its columns, for FP8

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, self._layer.bias, back=False)

    def backward(self, dy: Tensor) -> Tensor:
        return self._product(dy, None, back=True)

    def _product(self, x: Tensor, bias: Tensor | None, *, back: bool) -> Tensor:
        weight = self._weight().to(x.dtype)
        weight, bias = weight.T if back else weight, None if bias is None else bias.to(x.dtype)
        if Part.FP8 not in self._on or any(size % _FP8_MULTIPLE for size in weight.shape):
            return _linear(x, weight, bias)
        if back not in self._scales:
            self._scales[back] = _row_scales(weight)
        x_scales, weight_scales = _row_scales(x), self._scales[back]
        x8, weight8 = self._to_fp8(x, x_scales), self._to_fp8(weight, weight_scales)
        if x.is_cuda:
            return torch._scaled_mm(x8, weight8.T, x_scales, weight_scales.view(1, -1), bias, out_dtype=x.dtype)
        return nn.functional.linear(x8.float() * x_scales, weight8.float() * weight_scales, bias).to(x.dtype)

    def _weight(self) -> Tensor:
        """It is looked up each time, since FSDP swaps it in for the forward pass and again for the backward one."""
        layer = self._layer
        if state := getattr(layer.weight, "quant_state", None) or getattr(layer, "quant_state", None):
            from bitsandbytes.functional import dequantize_4bit

            return dequantize_4bit(layer.weight.data.view(-1, 1), state)
        return layer.weight.T if isinstance(layer, Conv1D) else layer.weight

    def _to_fp8(self, matrix: Tensor, scales: Tensor) -> Tensor:
        if Part.KERNELS in self._on:
            return kernels().cast(matrix, scales, _FP8)
        return (matrix / scales).to(_FP8, memory_format=torch.contiguous_format)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _HAS_AVX512 and x.is_cpu and x.dtype == torch.float32:  # torch's usual library leaves it unused on AMD's cores
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


def _row_scales(matrix: Tensor) -> Tensor:
    """What brings each row's largest value to FP8's largest."""
    largest = torch.linalg.vector_norm(matrix, torch.inf, dim=1, keepdim=True, dtype=torch.float32)
    return largest.div_(torch.finfo(_FP8).max).clamp_(min=1e-30)
