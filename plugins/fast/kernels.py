"""Triton kernels for what memory bandwidth bounds. Each reads its inputs once, and computes in fp32.

An argument that is None compiles its branch away. A pitch is the distance from one row to the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096  # values that one program handles
_TILE = 64
_GATE_COLUMNS = 512


@triton.jit
def _tile(rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows and columns, and which of their values exist."""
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
    inverse,
    eps,
    OFFSET: tl.constexpr,
    rows,
    width,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    row, column, inside = _tile(rows, width, ROWS, WIDTH)
    at = row * width + column
    values = tl.load(x + at, inside, other=0.0).to(tl.float32)
    if addend is not None:
        rounded = (values + tl.load(addend + at, inside, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        values = rounded.to(tl.float32)
    gain = tl.load(weight + column, column < width, other=0.0).to(tl.float32) + OFFSET
    factor = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
    tl.store(inverse + row, factor, row < rows)
    tl.store(y + at, values * factor * gain, inside)


@triton.jit(do_not_specialize=["rows"])
def _norm_back(
    x, weight, dy, d_residual, inverse, dx, OFFSET: tl.constexpr, rows, width, ROWS: tl.constexpr, WIDTH: tl.constexpr
):
    row, column, inside = _tile(rows, width, ROWS, WIDTH)
    at = row * width + column
    factor = tl.load(inverse + row, row < rows, other=0.0)
    unit = tl.load(x + at, inside, other=0.0).to(tl.float32) * factor
    gain = tl.load(weight + column, column < width, other=0.0).to(tl.float32) + OFFSET
    wanted = tl.load(dy + at, inside, other=0.0).to(tl.float32) * gain
    gradient = factor * (wanted - unit * (tl.sum(wanted * unit, 1, keep_dims=True) / width))
    if d_residual is not None:
        gradient += tl.load(d_residual + at, inside, other=0.0).to(tl.float32)
    tl.store(dx + at, gradient, inside)


@triton.jit(do_not_specialize=["rows"])
def _rotate(x, cos, sin, y, pitch, heads, rows, half, BACK: tl.constexpr, ROWS: tl.constexpr, HALF: tl.constexpr):
    """A row is one head of one token."""
    row, column, inside = _tile(rows, half, ROWS, HALF)
    token, head = row // heads, row % heads
    angle = token * 2 * half + column
    cos_first, cos_second = (
        tl.load(cos + angle, inside).to(tl.float32),
        tl.load(cos + angle + half, inside).to(tl.float32),
    )
    sin_first, sin_second = (
        tl.load(sin + angle, inside).to(tl.float32),
        tl.load(sin + angle + half, inside).to(tl.float32),
    )
    if BACK:
        sin_first, sin_second = -sin_second, -sin_first
    source, target = x + token * pitch + head * 2 * half + column, y + row * 2 * half + column
    first, second = tl.load(source, inside).to(tl.float32), tl.load(source + half, inside).to(tl.float32)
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
    """SiLU and tanh's GELU are both x * sigmoid(z)."""
    row, column, inside = _tile(rows, width, ROWS, COLUMNS)
    at, result = row * pitch + column, gated + row * gated_pitch + column
    x, other = tl.load(gate + at, inside).to(tl.float32), tl.load(up + at, inside).to(tl.float32)
    if GELU:
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope = 1.5957691216057308 * x * (1 + 0.134145 * x * x)
    else:
        share = tl.sigmoid(x)
        slope = x
    if d_gate is not None:
        wanted = tl.load(result, inside).to(tl.float32)
        tl.store(d_up + row * d_pitch + column, wanted * x * share, inside)
        tl.store(d_gate + row * d_pitch + column, wanted * other * share * (1 + (1 - share) * slope), inside)
    tl.store(result, x * share * other, inside)


@triton.jit
def _scaled(values, row, column, rows, width, row_scales, column_scales):
    if row_scales is not None:
        values *= 1 / tl.load(row_scales + row, row < rows, other=1.0)
    if column_scales is not None:
        values *= 1 / tl.load(column_scales + column, column < width, other=1.0)
    return values


@triton.jit
def _cast(x, x_strides, y, y_strides, row_scales, column_scales, rows, width, TILE: tl.constexpr):
    row, column, inside = _tile(rows, width, TILE, TILE)
    values = tl.load(x + row * x_strides[0] + column * x_strides[1], inside).to(tl.float32)
    values = _scaled(values, row, column, rows, width, row_scales, column_scales)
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
    """A program takes one block of each of its rows. Those past the weight's last column write `b` among zeros."""
    row, column, inside = _tile(rows, y_width, ROWS, BLOCK)
    target = y + row * y_strides[0] + column * y_strides[1]
    if tl.program_id(1) * BLOCK < width:
        block = row * (width // BLOCK) + tl.program_id(1)
        scale = tl.load(absmax + block, row < rows, other=0)
        if nested is not None:  # the scales are quantized too: their code, scales, offset and block size
            scale = tl.load(nested[0] + scale.to(tl.int32)) * tl.load(nested[1] + block // nested[3], row < rows)
            scale += tl.load(nested[2])
        pairs = tl.load(packed + block * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :], row < rows, other=0).to(
            tl.int32
        )
        values = tl.load(code + tl.interleave(pairs >> 4, pairs & 15)) * scale
        values = _scaled(values, row, column, rows, width, row_scales, column_scales)
        tl.store(target, values.to(y.dtype.element_ty), inside)
    else:
        own = column - width - b_start
        tail = tl.load(b + row * b_rank + own, inside & (own >= 0) & (own < b_rank), other=0.0)
        tl.store(target, tail.to(y.dtype.element_ty), inside)


def norm(x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, offset: int) -> tuple[Tensor, Tensor, Tensor]:
    """`x + addend`, its normalised rows, and the inverse of each row's root mean square."""
    total = x if addend is None else torch.empty_like(x, dtype=torch.result_type(x, addend))
    y, inverse = torch.empty_like(total), x.new_empty(len(x), dtype=torch.float32)
    _by_rows(_norm, x, addend, weight, total, y, inverse, eps, offset)
    return total, y, inverse


def norm_back(x: Tensor, weight: Tensor, dy: Tensor, d_residual: Tensor | None, inverse: Tensor, offset: int) -> Tensor:
    dx = torch.empty_like(x)
    _by_rows(_norm_back, x, weight, dy, d_residual, inverse, dx, offset)
    return dx


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, back: bool) -> Tensor:
    """`x` is batch, tokens, heads, head size. It may be some of the columns of a merged projection."""
    y, (*_, heads, size) = x.new_empty(x.shape), x.shape
    x = x.reshape(-1, heads * size)
    x = x if x.stride(1) == 1 else x.contiguous()
    rows, half = len(x) * heads, triton.next_power_of_2(size // 2)
    tile = max(1, _BLOCK // 2 // half), half
    _launch(
        _rotate,
        (triton.cdiv(rows, tile[0]),),
        x,
        cos,
        sin,
        y,
        x.stride(0),
        heads,
        rows,
        size // 2,
        back,
        *tile,
        num_warps=8,
    )
    return y


def gate(x: Tensor, up: Tensor, is_gelu: bool, gated: Tensor, gradients: Sequence[Tensor] | None = None) -> None:
    """Fills `gated`. Backward, that holds its own gradient at first, from which those of `x` and `up` are filled in."""
    columns = min(_GATE_COLUMNS, triton.next_power_of_2(x.shape[1]))
    tile = _BLOCK // columns, columns
    pitches = x.stride(0), gated.stride(0), gradients[0].stride(0) if gradients else 0
    outputs = gated, *(gradients or (None, None))
    _launch(_gate, _grid(x, *tile), x, up, *outputs, *pitches, *x.shape, is_gelu, *tile, num_warps=8)


def cast(x: Tensor, scales: Tensor, out: Tensor) -> None:
    """`out = x / scales`, with any strides. `scales` is one column or one row."""
    _launch(_cast, _grid(x, _TILE, _TILE), x, x.stride(), out, out.stride(), *_by_side(scales), *x.shape, _TILE)


def unpack(
    packed: Tensor, state: Any, out: Tensor, *, scales: Tensor | None = None, b: Tensor | None = None, b_start: int = 0
) -> None:
    """As `cast`, from bitsandbytes' 4 bits. Any further columns of `out` get `b` from `b_start` on, and zeros."""
    second, tile = state.state2, (_TILE, state.blocksize)
    nested = (second.code, second.absmax, state.offset, second.blocksize) if state.nested else None
    weight = packed.view(torch.uint8), state.code, state.absmax, nested
    adapter = (b, b_start, b.shape[1]) if b is not None and b.numel() else (state.code, 0, 0)  # never read
    sizes = *state.shape, out.shape[1], *tile
    _launch(_unpack, _grid(out, *tile), *weight, out, out.stride(), *_by_side(scales), *adapter, *sizes)


def _by_side(scales: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, scales) if scales is None or scales.shape[1] > 1 else (scales, None)


def _grid(matrix: Tensor, rows: int, columns: int) -> tuple[int, int]:
    return triton.cdiv(len(matrix), rows), triton.cdiv(matrix.shape[1], columns)


def _by_rows(kernel: Any, x: Tensor, *arguments: Any) -> None:
    width = triton.next_power_of_2(x.shape[1])
    rows = max(1, _BLOCK // width)
    _launch(kernel, _grid(x, rows, width), x, *arguments, *x.shape, rows, width, num_warps=8)


def _launch(kernel: Any, grid: tuple[int, ...], x: Tensor, *arguments: Any, **options: Any) -> None:
    with torch.cuda.device_of(x):  # Triton launches on the current GPU, and a split model has several
        kernel[grid](x, *arguments, **options)
