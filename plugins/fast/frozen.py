"""Products with the frozen weights of layers that read one input.

A 4-bit weight is unpacked for each product, and never kept. Weights that must be unpacked or cast anyway are written
into one matrix, and take one matmul. The adapter's product then joins that matmul as a few more inner columns, which
spares the result a second trip through memory:

    forward     y  = [x, low_rank] @ [W, B].T            backward     dx = [dy, d_low_rank] @ [W; A]
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from plugins.fast.matmul import add_matmul, linear, matmul
from plugins.fast.parts import Part, Parts, kernels

_FP8 = torch.float8_e4m3fn
_FP8_MULTIPLE = 16  # an FP8 matmul needs both of a weight's sizes to be multiples of this
_RANK_MULTIPLE = 8  # tensor cores need the number of inner columns to be a multiple of this
_PITCH_MULTIPLE = 64  # so that each row of a matrix begins on a cache line


def is_frozen_linear(layer: nn.Module) -> bool:
    """Return whether this is a linear layer, unquantized or in 4 bits, of which nothing is trained."""
    is_linear = type(layer) in (nn.Linear, Conv1D) or type(layer).__name__ == "Linear4bit"
    return is_linear and not any(parameter.requires_grad for parameter in layer.parameters())


def input_width(layer: nn.Module) -> int:
    """Return the number of a linear layer's input features, however its weight is stored."""
    if isinstance(layer, Conv1D):
        return layer.nx
    return layer.in_features


def _output_width(layer: nn.Module) -> int:
    """Return the number of a linear layer's output features, however its weight is stored."""
    if isinstance(layer, Conv1D):
        return layer.nf
    return layer.out_features


class Operand(NamedTuple):
    """The left factor of a product: in the forward pass the one input, and backward a gradient for each layer."""

    pieces: Sequence[Tensor]
    # If the pieces already lie side by side in one matrix: that matrix, with room at its end for the adapter's columns.
    buffer: Tensor | None = None

    @classmethod
    def empty(cls, like: Tensor, widths: Sequence[int], rank: int) -> Operand:
        """Allocate pieces of these widths side by side, with `rank` spare columns and as many rows as `like`."""
        width = sum(widths)
        buffer = _empty_aligned(like, len(like), width + rank)
        return cls(buffer[:, :width].split(widths, 1), buffer)

    def joined(self, low_rank: Tensor | None = None) -> Tensor:
        """Return the pieces side by side in one matrix, followed by the columns of `low_rank`. Copy only if needed."""
        widths = [piece.shape[1] for piece in self.pieces]
        rank = 0 if low_rank is None else low_rank.shape[1]
        if len(widths) == 1 and not rank:
            return self.pieces[0]

        buffer = self.buffer
        if buffer is None:
            targets, buffer = self.empty(self.pieces[0], widths, rank)
            for target, piece in zip(targets, self.pieces, strict=True):
                target.copy_(piece)
        assert buffer is not None

        width = sum(widths)
        if rank:
            buffer[:, width:] = low_rank
        return buffer[:, : width + rank]


class FrozenLayers:
    """Frozen linear layers that read the same input, such as the query, key and value projections."""

    def __init__(self, layers: Sequence[nn.Module], parts_on: Parts) -> None:
        self._layers = layers
        self._parts_on = parts_on
        self.output_widths = [_output_width(layer) for layer in layers]
        self.input_width = input_width(layers[0])
        self._fp8_scales: dict[bool, Tensor] = {}  # by whether they are for the backward pass

    def forward(self, x: Operand, low_rank: Tensor, bs: Sequence[Tensor], *, decodes: bool = False) -> Sequence[Tensor]:
        """Return each layer's output, to which its columns of `low_rank` times its LoRA matrix in `bs` are added.

        `x` is the layers' one input, as its only piece. It may have spare columns, into which `low_rank` goes.
        While a model `decodes`, `x` has one token of each row, which would not repay unpacking or casting a weight.
        """
        outputs: Sequence[Tensor]
        if decodes and low_rank.is_cuda:
            outputs = [_product_as_stored(x.pieces[0], layer) for layer in self._layers]
        elif self._uses_fp8:
            outputs = self._split_by_layer(self._fp8_product(x.joined(), self._joined_bias(), is_backward=False))
        elif self._can_join_adapter(low_rank.shape[1]):
            return self._forward_in_one_matmul(x, low_rank, bs)
        else:
            outputs = [linear(x.pieces[0], _weight(layer).to(low_rank.dtype), layer.bias) for layer in self._layers]

        ranks = [b.shape[1] for b in bs]
        for output, columns, b in zip(outputs, low_rank.split(ranks, 1), bs, strict=True):
            if b.numel():
                add_matmul(output, columns, b.T)
        return outputs

    def backward(self, dy: Operand, d_low_rank: Tensor, a: Tensor) -> Tensor:
        """Return the input's gradient through the frozen weights, plus `d_low_rank @ a` through the adapters."""
        if self._uses_fp8:
            dx = self._fp8_product(dy.joined(), None, is_backward=True)
        elif self._can_join_adapter(len(a)):
            return self._backward_in_one_matmul(dy, d_low_rank, a)
        else:
            dx = matmul(dy.pieces[0], _weight(self._layers[0]).to(a.dtype))
            for piece, layer in zip(dy.pieces[1:], self._layers[1:], strict=True):
                add_matmul(dx, piece, _weight(layer).to(a.dtype))

        if len(a):
            add_matmul(dx, d_low_rank, a)
        return dx

    def _forward_in_one_matmul(self, x: Operand, low_rank: Tensor, bs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return each layer's output as `[x, low_rank] @ [W, B].T`, by unpacking the 4-bit weights beside their Bs."""
        matrix = _empty_aligned(low_rank, sum(self.output_widths), self.input_width + low_rank.shape[1])
        b_start = 0
        for layer, rows, b in zip(self._layers, matrix.split(self.output_widths), bs, strict=True):
            kernels().unpack(layer.weight.data, _quant_state(layer), rows, b=b, b_start=b_start)
            b_start += b.shape[1]
        return self._split_by_layer(linear(x.joined(low_rank), matrix, self._joined_bias()))

    def _backward_in_one_matmul(self, dy: Operand, d_low_rank: Tensor, a: Tensor) -> Tensor:
        """Return the input's gradient as `[dy, d_low_rank] @ [W; A]`, by unpacking the 4-bit weights above `a`."""
        frozen_rows = sum(self.output_widths)
        matrix = a.new_empty(frozen_rows + len(a), self.input_width)
        for layer, rows in zip(self._layers, matrix[:frozen_rows].split(self.output_widths), strict=True):
            kernels().unpack(layer.weight.data, _quant_state(layer), rows)
        matrix[frozen_rows:] = a
        return matmul(dy.joined(d_low_rank), matrix)

    @property
    def _uses_fp8(self) -> bool:
        """Whether FP8 matmuls are on, and every weight has a shape that they take."""
        if Part.FP8 not in self._parts_on:
            return False
        return all(width % _FP8_MULTIPLE == 0 for width in (*self.output_widths, self.input_width))

    def _can_join_adapter(self, rank: int) -> bool:
        """Return whether adapters of this total rank can share one matmul with the unpacked frozen weights."""
        return rank % _RANK_MULTIPLE == 0 and all(self._kernel_can_unpack(layer) for layer in self._layers)

    def _kernel_can_unpack(self, layer: nn.Module) -> bool:
        """Return whether the Triton kernels are on, and the layer has 4-bit rows that consist of whole blocks."""
        state = _quant_state(layer)
        return Part.KERNELS in self._parts_on and state is not None and self.input_width % state.blocksize == 0

    def _split_by_layer(self, outputs: Tensor) -> Sequence[Tensor]:
        """Cut the columns of a joint product into each layer's output.

        They are detached, since autograd forbids a model to change views that a custom function returned in place.
        """
        return [piece.detach() for piece in outputs.split(self.output_widths, 1)]

    def _joined_bias(self) -> Tensor | None:
        """Return the layers' biases end to end, or None if they have none. Either all have a bias or none has."""
        biases = [layer.bias for layer in self._layers]
        if len(biases) == 1 or biases[0] is None:
            return biases[0]
        return torch.cat(biases)

    def _fp8_product(self, x: Tensor, bias: Tensor | None, *, is_backward: bool) -> Tensor:
        """Return `x @ W.T + bias`, or in the backward pass `x @ W`, with both factors rounded to FP8.

        W is all layers' weights, stacked. Both factors have a scale for each run of values that the product sums over.
        """
        weight_scales = self._weight_scales(is_backward)
        x_scales = _row_scales(x)
        if bias is not None:
            bias = bias.to(x.dtype)

        x_fp8 = x.new_empty(x.shape, dtype=_FP8)
        matrix = x.new_empty(len(weight_scales), x.shape[1], dtype=_FP8)
        self._cast(x, x_scales, x_fp8)
        self._cast_weights(weight_scales, matrix, is_backward)

        if x.is_cuda:
            return torch._scaled_mm(x_fp8, matrix.T, x_scales, weight_scales.view(1, -1), bias, out_dtype=x.dtype)
        return linear(x_fp8.float() * x_scales, matrix.float() * weight_scales, bias).to(x.dtype)

    def _weight_scales(self, is_backward: bool) -> Tensor:
        """Return an FP8 scale for each row of the stacked weights, or backward for each column. They are kept."""
        if is_backward not in self._fp8_scales:
            if is_backward:
                by_layer = [_row_scales(_weight(layer).T) for layer in self._layers]
                self._fp8_scales[is_backward] = functools.reduce(torch.maximum, by_layer)
            else:
                by_layer = [_row_scales(_weight(layer)) for layer in self._layers]
                self._fp8_scales[is_backward] = torch.cat(by_layer)
        return self._fp8_scales[is_backward]

    def _cast_weights(self, scales: Tensor, matrix: Tensor, is_backward: bool) -> None:
        """Fill the FP8 `matrix` with the stacked weights divided by `scales`, transposed for the backward pass."""
        if is_backward:
            targets = matrix.T.split(self.output_widths)
            scales_by_layer = [scales.T] * len(targets)
        else:
            targets = matrix.split(self.output_widths)
            scales_by_layer = scales.split(self.output_widths)

        for layer, target, layer_scales in zip(self._layers, targets, scales_by_layer, strict=True):
            if self._kernel_can_unpack(layer):
                kernels().unpack(layer.weight.data, _quant_state(layer), target, scales=layer_scales)
            else:
                self._cast(_weight(layer), layer_scales, target)

    def _cast(self, x: Tensor, scales: Tensor, out: Tensor) -> None:
        """Write `x / scales` into `out`, in the dtype of `out`."""
        if Part.KERNELS in self._parts_on:
            kernels().cast(x, scales, out)
        else:
            out.copy_(x / scales)


def _quant_state(layer: nn.Module) -> Any:
    """Return bitsandbytes' description of the layer's 4-bit weight, or None if the weight is not in 4 bits."""
    return getattr(layer.weight, "quant_state", None) or getattr(layer, "quant_state", None)


def _weight(layer: nn.Module) -> Tensor:
    """Return the layer's weight in the shape (outputs, inputs), dequantized if it is in 4 bits.

    It is looked up each time, since FSDP swaps it in for the forward pass and again for the backward pass.
    """
    state = _quant_state(layer)
    if state:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(layer.weight.data.view(-1, 1), state)
    if isinstance(layer, Conv1D):
        return layer.weight.T
    return layer.weight


def _product_as_stored(x: Tensor, layer: nn.Module) -> Tensor:
    """Apply a layer without unpacking its weight first. bitsandbytes has a kernel that reads the 4 bits."""
    state = _quant_state(layer)
    if state is None:
        return linear(x, _weight(layer).to(x.dtype), layer.bias)

    from bitsandbytes import matmul_4bit

    bias = layer.bias
    if bias is not None:
        bias = bias.to(x.dtype)
    return matmul_4bit(x.contiguous(), layer.weight.data, state, bias=bias)


def _empty_aligned(like: Tensor, rows: int, columns: int) -> Tensor:
    """Allocate a matrix with the dtype and device of `like`, padded so that each row begins on a cache line."""
    padding = -columns % _PITCH_MULTIPLE
    return like.new_empty(rows, columns + padding)[:, :columns]


def _row_scales(matrix: Tensor) -> Tensor:
    """Return a column with, for each row, the divisor that brings its largest magnitude to FP8's largest value."""
    largest = torch.linalg.vector_norm(matrix, torch.inf, dim=1, keepdim=True, dtype=torch.float32)
    return largest.div_(torch.finfo(_FP8).max).clamp_(min=1e-30)
