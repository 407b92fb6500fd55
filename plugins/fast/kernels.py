"""Triton kernels for operations that memory bandwidth bounds. Each reads its inputs once, and computes in fp32.

The kernels come first, and then the functions that launch them. An argument that is None compiles its branch away.
A pitch is the distance in memory from one row to the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_VALUES_PER_PROGRAM = 4096
_TILE = 64  # the rows that one program of `_cast` or `_unpack` takes, and the columns too for `_cast`
_GATE_COLUMNS = 512


@triton.jit
def _tile(rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return the row and column indices of this program's tile, and the mask of those that are inside the matrix."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit(do_not_specialize=["rows"])
def _norm(
    x,
    addend,
    weight,
    total,
    y,
    inverse_rms,
    eps,
    OFFSET: tl.constexpr,
    rows,
    width,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Write the RMS norm of each row of `x + addend` to `y`, with a gain of `weight + OFFSET`.

    Also write each row's `inverse_rms` for the backward pass, and, if there is an addend, the sum to `total`.
    """
    row, column, inside = _tile(rows, width, ROWS, WIDTH)
    at = row * width + column
    values = tl.load(x + at, inside, other=0.0).to(tl.float32)
    if addend is not None:
        rounded = (values + tl.load(addend + at, inside, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        values = rounded.to(tl.float32)

    gain = tl.load(weight + column, column < width, other=0.0).to(tl.float32) + OFFSET
    factor = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
    tl.store(inverse_rms + row, factor, row < rows)
    tl.store(y + at, values * factor * gain, inside)


@triton.jit(do_not_specialize=["rows"])
def _norm_back(
    x,
    weight,
    dy,
    d_residual,
    inverse_rms,
    dx,
    OFFSET: tl.constexpr,
    rows,
    width,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Write the gradient of an RMS norm's input `x` to `dx`, given its output's gradient `dy`. Add any `d_residual`."""
    row, column, inside = _tile(rows, width, ROWS, WIDTH)
    at = row * width + column
    factor = tl.load(inverse_rms + row, row < rows, other=0.0)
    normed = tl.load(x + at, inside, other=0.0).to(tl.float32) * factor
    gain = tl.load(weight + column, column < width, other=0.0).to(tl.float32) + OFFSET
    d_normed = tl.load(dy + at, inside, other=0.0).to(tl.float32) * gain

    gradient = factor * (d_normed - normed * (tl.sum(d_normed * normed, 1, keep_dims=True) / width))
    if d_residual is not None:
        gradient += tl.load(d_residual + at, inside, other=0.0).to(tl.float32)
    tl.store(dx + at, gradient, inside)


@triton.jit(do_not_specialize=["rows"])
def _rotate(x, cos, sin, y, pitch, heads, rows, half, BACK: tl.constexpr, ROWS: tl.constexpr, HALF: tl.constexpr):
    """Write the rotary embedding of `x` to `y`, or with `BACK` the transposed rotation, for the backward pass.

    A row is one head of one token. Each value of its first half is rotated with the same value of its second half.
    """
    row, column, inside = _tile(rows, half, ROWS, HALF)
    token = row // heads
    head = row % heads

    angle = token * 2 * half + column
    cos_first = tl.load(cos + angle, inside).to(tl.float32)
    cos_second = tl.load(cos + angle + half, inside).to(tl.float32)
    sin_first = tl.load(sin + angle, inside).to(tl.float32)
    sin_second = tl.load(sin + angle + half, inside).to(tl.float32)
    if BACK:
        sin_first, sin_second = -sin_second, -sin_first

    source = x + token * pitch + head * 2 * half + column
    target = y + row * 2 * half + column
    first = tl.load(source, inside).to(tl.float32)
    second = tl.load(source + half, inside).to(tl.float32)
    tl.store(target, first * cos_first - second * sin_first, inside)
    tl.store(target + half, second * cos_second + first * sin_second, inside)


@triton.jit(do_not_specialize=["rows"])
def _gate(
    gate,
    up,
    gated,
    d_gate,
    d_up,
    pitch,
    gated_pitch,
    d_pitch,
    rows,
    width,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Write `activation(gate) * up` to `gated`.

    In the backward pass `gated` first holds that product's gradient, from which `d_gate` and `d_up` are written too.
    """
    row, column, inside = _tile(rows, width, ROWS, COLUMNS)
    at = row * pitch + column
    target = gated + row * gated_pitch + column
    x = tl.load(gate + at, inside).to(tl.float32)
    up_values = tl.load(up + at, inside).to(tl.float32)

    # SiLU and the tanh approximation of GELU are both x * sigmoid(z). `slope` is x * dz/dx.
    if GELU:
        sigmoid = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope = 1.5957691216057308 * x * (1 + 0.134145 * x * x)
    else:
        sigmoid = tl.sigmoid(x)
        slope = x

    if d_gate is not None:
        d_gated = tl.load(target, inside).to(tl.float32)
        tl.store(d_up + row * d_pitch + column, d_gated * x * sigmoid, inside)
        tl.store(d_gate + row * d_pitch + column, d_gated * up_values * sigmoid * (1 + (1 - sigmoid) * slope), inside)
    tl.store(target, x * sigmoid * up_values, inside)


@triton.jit
def _divide_by_scales(values, row, column, rows, width, row_scales, column_scales):
    """Return a tile of values divided by the scales of their rows or of their columns, whichever are given."""
    if row_scales is not None:
        values *= 1 / tl.load(row_scales + row, row < rows, other=1.0)
    if column_scales is not None:
        values *= 1 / tl.load(column_scales + column, column < width, other=1.0)
    return values


@triton.jit
def _cast(x, x_strides, y, y_strides, row_scales, column_scales, rows, width, TILE: tl.constexpr):
    """Write `x`, divided by the scales of its rows or columns, to `y` in the dtype of `y`."""
    row, column, inside = _tile(rows, width, TILE, TILE)
    values = tl.load(x + row * x_strides[0] + column * x_strides[1], inside).to(tl.float32)
    values = _divide_by_scales(values, row, column, rows, width, row_scales, column_scales)
    tl.store(y + row * y_strides[0] + column * y_strides[1], values.to(y.dtype.element_ty), inside)


@triton.jit
def _unpack(
    packed,
    code,
    absmax,
    nested,
    y,
    y_strides,
    row_scales,
    column_scales,
    b,
    b_start,
    b_rank,
    rows,
    width,
    y_width,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Dequantize a 4-bit weight into the first `width` columns of `y`. Fill the others with LoRA's `b` among zeros.

    A program takes one quantization block of each of its rows. A weight is its entry in `code` times its block's scale.
    """
    row, column, inside = _tile(rows, y_width, ROWS, BLOCK)
    target = y + row * y_strides[0] + column * y_strides[1]
    if tl.program_id(1) * BLOCK < width:
        block = row * (width // BLOCK) + tl.program_id(1)
        scale = tl.load(absmax + block, row < rows, other=0)
        if nested is not None:  # the scales are quantized too, and this holds their code, scales, offset and block size
            scale = tl.load(nested[0] + scale.to(tl.int32)) * tl.load(nested[1] + block // nested[3], row < rows)
            scale += tl.load(nested[2])

        # Each byte holds a pair of weights, the first in its upper four bits.
        source = packed + block * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
        pairs = tl.load(source, row < rows, other=0).to(tl.int32)
        values = tl.load(code + tl.interleave(pairs >> 4, pairs & 15)) * scale
        values = _divide_by_scales(values, row, column, rows, width, row_scales, column_scales)
        tl.store(target, values.to(y.dtype.element_ty), inside)
    else:
        b_column = column - width - b_start
        b_values = tl.load(b + row * b_rank + b_column, inside & (b_column >= 0) & (b_column < b_rank), other=0.0)
        tl.store(target, b_values.to(y.dtype.element_ty), inside)


def norm(x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, offset: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return `x + addend`, the RMS norm of its rows, and the inverse of each row's root mean square."""
    total = x
    if addend is not None:
        total = torch.empty_like(x, dtype=torch.result_type(x, addend))
    y = torch.empty_like(total)
    inverse_rms = x.new_empty(len(x), dtype=torch.float32)
    _launch_on_whole_rows(_norm, x, addend, weight, total, y, inverse_rms, eps, offset)
    return total, y, inverse_rms


def norm_back(
    x: Tensor, weight: Tensor, dy: Tensor, d_residual: Tensor | None, inverse_rms: Tensor, offset: int
) -> Tensor:
    """Return the gradient of an RMS norm's input `x`, given its output's gradient `dy`, plus any `d_residual`."""
    dx = torch.empty_like(x)
    _launch_on_whole_rows(_norm_back, x, weight, dy, d_residual, inverse_rms, dx, offset)
    return dx


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, back: bool) -> Tensor:
    """Return `x` with rotary embedding applied, or rotated `back` for the backward pass.

    `x` has the shape (batch, tokens, heads, head size). It may be some of the columns of a merged projection.
    """
    y = x.new_empty(x.shape)
    heads, head_size = x.shape[-2:]
    x = x.reshape(-1, heads * head_size)
    if x.stride(1) != 1:
        x = x.contiguous()

    rows = len(x) * heads
    half = head_size // 2
    tile_columns = triton.next_power_of_2(half)
    tile_rows = max(1, _VALUES_PER_PROGRAM // 2 // tile_columns)
    grid = (triton.cdiv(rows, tile_rows),)
    _launch(_rotate, grid, x, cos, sin, y, x.stride(0), heads, rows, half, back, tile_rows, tile_columns, num_warps=8)
    return y


def gate(x: Tensor, up: Tensor, is_gelu: bool, gated: Tensor, gradients: Sequence[Tensor] | None = None) -> None:
    """Fill `gated` with `activation(x) * up`.

    In the backward pass `gated` first holds that product's gradient. The two `gradients`, of `x` and of `up`, are then
    filled in too.
    """
    if gradients:
        dx, d_up = gradients
        gradient_pitch = dx.stride(0)
    else:
        dx = d_up = None
        gradient_pitch = 0

    tile_columns = min(_GATE_COLUMNS, triton.next_power_of_2(x.shape[1]))
    tile = (_VALUES_PER_PROGRAM // tile_columns, tile_columns)
    pitches = (x.stride(0), gated.stride(0), gradient_pitch)
    _launch(_gate, _grid(x, *tile), x, up, gated, dx, d_up, *pitches, *x.shape, is_gelu, *tile, num_warps=8)


def cast(x: Tensor, scales: Tensor, out: Tensor) -> None:
    """Write `x / scales` to `out`. Both matrices may have any strides, and `scales` is one column or one row."""
    row_scales, column_scales = _row_and_column_scales(scales)
    _launch(_cast, _grid(x, _TILE, _TILE), x, x.stride(), out, out.stride(), row_scales, column_scales, *x.shape, _TILE)


def unpack(
    packed: Tensor, state: Any, out: Tensor, *, scales: Tensor | None = None, b: Tensor | None = None, b_start: int = 0
) -> None:
    """Dequantize a 4-bit weight of bitsandbytes into `out`, divided by `scales` if there are any, as in `cast`.

    If `out` is wider than the weight, its further columns get LoRA's `b` from `b_start` on, and zeros elsewhere.
    """
    nested = None
    if state.nested:
        nested = (state.state2.code, state.state2.absmax, state.offset, state.state2.blocksize)
    weight = (packed.view(torch.uint8), state.code, state.absmax, nested)

    adapter = (state.code, 0, 0)  # without `b` the kernel still needs a pointer, but with rank 0 it reads nothing there
    if b is not None and b.numel():
        adapter = (b, b_start, b.shape[1])

    tile = (_TILE, state.blocksize)
    sizes = (*state.shape, out.shape[1], *tile)
    _launch(_unpack, _grid(out, *tile), *weight, out, out.stride(), *_row_and_column_scales(scales), *adapter, *sizes)


def _row_and_column_scales(scales: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Return the kernels' `row_scales` and `column_scales`. The shape of `scales` tells which of the two it is."""
    if scales is None:
        return None, None
    if scales.shape[1] > 1:
        return None, scales
    return scales, None


def _grid(matrix: Tensor, tile_rows: int, tile_columns: int) -> tuple[int, int]:
    """Return how many tiles cover the matrix, down and across."""
    return triton.cdiv(len(matrix), tile_rows), triton.cdiv(matrix.shape[1], tile_columns)


def _launch_on_whole_rows(kernel: Any, x: Tensor, *arguments: Any) -> None:
    """Launch a kernel whose programs each take whole rows of `x`, and whose last arguments are its shape and tile."""
    tile_columns = triton.next_power_of_2(x.shape[1])
    tile_rows = max(1, _VALUES_PER_PROGRAM // tile_columns)
    _launch(kernel, _grid(x, tile_rows, tile_columns), x, *arguments, *x.shape, tile_rows, tile_columns, num_warps=8)


def _launch(kernel: Any, grid: tuple[int, ...], x: Tensor, *arguments: Any, **options: Any) -> None:
    """Launch a kernel on the GPU that holds its first argument `x`."""
    with torch.cuda.device_of(x):  # Triton launches on the current GPU, and a split model has several
        kernel[grid](x, *arguments, **options)
