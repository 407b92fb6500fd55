"""Products with the frozen weights of layers that read one input. A 4-bit weight is unpacked for each, and never kept.

Weights that must be unpacked or cast anyway are written into one matrix, and take one matmul. The adapter's result
then rides along as a few more inner columns, which spares the result a second trip through memory:

    forward     y  = [x, narrow] @ [W, B].T            backward     dx = [dy, d_narrow] @ [W; A]
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from plugins.fast.matmul import add_matmul, linear, matmul
from plugins.fast.parts import Part, Parts, kernels

_FP8 = torch.float8_e4m3fn
_FP8_MULTIPLE = 16  # of both of a weight's sizes
_RANK_MULTIPLE = 8  # of the inner columns, for tensor cores
_PITCH_MULTIPLE = 64  # so that each row of a matrix begins on a cache line


def is_frozen_linear(layer: nn.Module) -> bool:
    is_linear = type(layer) in (nn.Linear, Conv1D) or type(layer).__name__ == "Linear4bit"
    return is_linear and not any(parameter.requires_grad for parameter in layer.parameters())


def shape_of(layer: nn.Module) -> tuple[int, int]:
    """Outputs and inputs, however the weight is stored."""
    return (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)


class Operand(NamedTuple):
    """The left factor of a product: forward the one input, and backward a gradient for each layer."""

    pieces: Sequence[Tensor]
    whole: Tensor | None = None  # if they lie side by side already, with room after them for the adapter's columns

    @classmethod
    def empty(cls, like: Tensor, widths: Sequence[int], rank: int) -> Operand:
        whole = _aligned(like, len(like), sum(widths) + rank)
        return cls(whole[:, : sum(widths)].split(widths, 1), whole)

    def joined(self, narrow: Tensor | None = None) -> Tensor:
        widths, rank = [piece.shape[1] for piece in self.pieces], 0 if narrow is None else narrow.shape[1]
        if len(widths) == 1 and not rank:
            return self.pieces[0]
        if (whole := self.whole) is None:
            places, whole = self.empty(self.pieces[0], widths, rank)
            for place, piece in zip(places, self.pieces, strict=True):
                place.copy_(piece)
        assert whole is not None
        if rank:
            whole[:, sum(widths) :] = narrow
        return whole[:, : sum(widths) + rank]


class Frozen:
    def __init__(self, layers: Sequence[nn.Module], on: Parts) -> None:
        self._layers, self._on = layers, on
        self.widths, self.inputs = [shape_of(layer)[0] for layer in layers], shape_of(layers[0])[1]
        self._scales: dict[bool, Tensor] = {}  # of the matrix's rows and of its columns, for FP8

    def forward(self, x: Operand, narrow: Tensor, bs: Sequence[Tensor], *, decodes: bool = False) -> Sequence[Tensor]:
        """Each layer's result, with its columns of `narrow` times its B added.

        While a model `decodes`, `x` has one token of each row, which would not repay unpacking or casting a weight.
        """
        ranks, rank = [b.shape[1] for b in bs], narrow.shape[1]
        ys: Sequence[Tensor]
        if decodes and narrow.is_cuda:
            ys = [_product_as_stored(x.pieces[0], layer) for layer in self._layers]
        elif self._is_fp8:
            ys = self._split(self._fp8_product(x.joined(), self._bias(), back=False))
        elif self._carries(rank):
            matrix, starts = _aligned(narrow, sum(self.widths), self.inputs + rank), itertools.accumulate([0, *ranks])
            for layer, rows, b, start in zip(self._layers, matrix.split(self.widths), bs, starts, strict=False):
                kernels().unpack(layer.weight.data, _quant_state(layer), rows, b=b, b_start=start)
            return self._split(linear(x.joined(narrow), matrix, self._bias()))
        else:
            ys = [linear(x.pieces[0], _weight(layer).to(narrow.dtype), layer.bias) for layer in self._layers]
        for y, columns, b in zip(ys, narrow.split(ranks, 1), bs, strict=True):
            if b.numel():
                add_matmul(y, columns, b.T)
        return ys

    def backward(self, dy: Operand, d_narrow: Tensor, a: Tensor) -> Tensor:
        """The input's gradient, with `d_narrow @ a` added."""
        if self._is_fp8:
            dx = self._fp8_product(dy.joined(), None, back=True)
        elif self._carries(len(a)):
            matrix = a.new_empty(sum(self.widths) + len(a), self.inputs)
            for layer, rows in zip(self._layers, matrix[: sum(self.widths)].split(self.widths), strict=True):
                kernels().unpack(layer.weight.data, _quant_state(layer), rows)
            matrix[sum(self.widths) :] = a
            return matmul(dy.joined(d_narrow), matrix)
        else:
            weights = (_weight(layer).to(a.dtype) for layer in self._layers)
            dx = matmul(dy.pieces[0], next(weights))
            for piece, weight in zip(dy.pieces[1:], weights, strict=True):
                add_matmul(dx, piece, weight)
        return add_matmul(dx, d_narrow, a) if len(a) else dx

    @property
    def _is_fp8(self) -> bool:
        return Part.FP8 in self._on and not any(size % _FP8_MULTIPLE for size in (*self.widths, self.inputs))

    def _carries(self, rank: int) -> bool:
        return rank % _RANK_MULTIPLE == 0 and all(map(self._unpacks, self._layers))

    def _unpacks(self, layer: nn.Module) -> bool:
        """The kernel takes rows that consist of whole blocks."""
        state = _quant_state(layer)
        return Part.KERNELS in self._on and state is not None and self.inputs % state.blocksize == 0

    def _split(self, y: Tensor) -> Sequence[Tensor]:
        """Detached, since autograd forbids a model to change a function's views in place."""
        return [piece.detach() for piece in y.split(self.widths, 1)]

    def _bias(self) -> Tensor | None:
        biases = [layer.bias for layer in self._layers]
        return torch.cat(biases) if biases[1:] and biases[0] is not None else biases[0]

    def _fp8_product(self, x: Tensor, bias: Tensor | None, *, back: bool) -> Tensor:
        """Both factors have a scale for each run of values that the product sums over."""
        if back not in self._scales:
            each = [_row_scales(_weight(layer).T if back else _weight(layer)) for layer in self._layers]
            self._scales[back] = functools.reduce(torch.maximum, each) if back else torch.cat(each)
        x_scales, scales, bias = _row_scales(x), self._scales[back], None if bias is None else bias.to(x.dtype)
        x8, matrix = x.new_empty(x.shape, dtype=_FP8), x.new_empty(len(scales), x.shape[1], dtype=_FP8)
        self._cast(x, x_scales, x8)
        outs = (matrix.T if back else matrix).split(self.widths)
        for layer, out, own in zip(
            self._layers, outs, [scales.T] * len(outs) if back else scales.split(self.widths), strict=True
        ):
            if self._unpacks(layer):
                kernels().unpack(layer.weight.data, _quant_state(layer), out, scales=own)
            else:
                self._cast(_weight(layer), own, out)
        if x.is_cuda:
            return torch._scaled_mm(x8, matrix.T, x_scales, scales.view(1, -1), bias, out_dtype=x.dtype)
        return linear(x8.float() * x_scales, matrix.float() * scales, bias).to(x.dtype)

    def _cast(self, x: Tensor, scales: Tensor, out: Tensor) -> None:
        if Part.KERNELS in self._on:
            kernels().cast(x, scales, out)
        else:
            out.copy_(x / scales)


def _quant_state(layer: nn.Module) -> Any:
    return getattr(layer.weight, "quant_state", None) or getattr(layer, "quant_state", None)


def _weight(layer: nn.Module) -> Tensor:
    """It is looked up each time, since FSDP swaps it in for the forward pass and again for the backward one."""
    if state := _quant_state(layer):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(layer.weight.data.view(-1, 1), state)
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _product_as_stored(x: Tensor, layer: nn.Module) -> Tensor:
    """Apply a layer without unpacking its weight first. bitsandbytes has a kernel that reads the 4 bits."""
    state = _quant_state(layer)
    if state is None:
        return linear(x, _weight(layer).to(x.dtype), layer.bias)
    from bitsandbytes import matmul_4bit

    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    return matmul_4bit(x.contiguous(), layer.weight.data, state, bias=bias)


def _aligned(like: Tensor, rows: int, columns: int) -> Tensor:
    return like.new_empty(rows, columns + -columns % _PITCH_MULTIPLE)[:, :columns]


def _row_scales(matrix: Tensor) -> Tensor:
    """What brings each row's largest value to FP8's largest."""
    largest = torch.linalg.vector_norm(matrix, torch.inf, dim=1, keepdim=True, dtype=torch.float32)
    return largest.div_(torch.finfo(_FP8).max).clamp_(min=1e-30)
