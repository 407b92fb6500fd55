"""Triton kernels for what memory bandwidth bounds. Each reads its inputs once, and computes in fp32."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096  # values that one program handles
_TILE = 64


@triton.jit
def _norm(x, weight, y, inverse, rows, width, eps, OFFSET: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    at, inside = row[:, None] * width + column[None, :], (row < rows)[:, None] & (column < width)[None, :]
    values = tl.load(x + at, inside, other=0.0).to(tl.float32)
    gain = tl.load(weight + column, column < width, other=0.0).to(tl.float32) + OFFSET
    factor = tl.rsqrt(tl.sum(values * values, 1) / width + eps)
    tl.store(inverse + row, factor, row < rows)
    tl.store(y + at, values * factor[:, None] * gain[None, :], inside)


@triton.jit
def _norm_back(x, weight, dy, inverse, dx, rows, width, OFFSET: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    at, inside = row[:, None] * width + column[None, :], (row < rows)[:, None] & (column < width)[None, :]
    factor = tl.load(inverse + row, row < rows, other=0.0)[:, None]
    unit = tl.load(x + at, inside, other=0.0).to(tl.float32) * factor
    gain = tl.load(weight + column, column < width, other=0.0).to(tl.float32) + OFFSET
    wanted = tl.load(dy + at, inside, other=0.0).to(tl.float32) * gain[None, :]
    tl.store(dx + at, factor * (wanted - unit * (tl.sum(wanted * unit, 1) / width)[:, None]), inside)


@triton.jit
def _rotate(x, cos, sin, y, heads, half, BACK: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr):
    token, head, column = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS), tl.arange(0, HALF)
    angle, has_angle = token * 2 * half + column[None, :], (column < half)[None, :]
    at, inside = (token * heads + head[:, None]) * 2 * half + column[None, :], (head < heads)[:, None] & has_angle
    cos_first = tl.load(cos + angle, has_angle).to(tl.float32)
    cos_second = tl.load(cos + angle + half, has_angle).to(tl.float32)
    sin_first = tl.load(sin + angle, has_angle).to(tl.float32)
    sin_second = tl.load(sin + angle + half, has_angle).to(tl.float32)
    if BACK:
        sin_first, sin_second = -sin_second, -sin_first
    first, second = tl.load(x + at, inside).to(tl.float32), tl.load(x + at + half, inside).to(tl.float32)
    tl.store(y + at, first * cos_first - second * sin_first, inside)
    tl.store(y + at + half, second * cos_second + first * sin_second, inside)


@triton.jit
def _gate(gate, up, gated, d_gated, d_up, size, GELU: tl.constexpr, BACK: tl.constexpr, BLOCK: tl.constexpr):
    """SiLU and tanh's GELU are both x * sigmoid(z). Backwards, the gate's gradient replaces `d_gated`."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    x, other = tl.load(gate + at, inside).to(tl.float32), tl.load(up + at, inside).to(tl.float32)
    if GELU:
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope = 1.5957691216057308 * x * (1 + 0.134145 * x * x)
    else:
        share = tl.sigmoid(x)
        slope = x
    tl.store(gated + at, x * share * other, inside)
    if BACK:
        wanted = tl.load(d_gated + at, inside).to(tl.float32)
        tl.store(d_up + at, wanted * x * share, inside)
        tl.store(d_gated + at, wanted * other * share * (1 + (1 - share) * slope), inside)


@triton.jit
def _cast(x, scales, y, rows, width, row_stride, column_stride, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    column = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = (row < rows)[:, None] & (column < width)[None, :]
    values = tl.load(x + row[:, None] * row_stride + column[None, :] * column_stride, inside).to(tl.float32)
    values = values / tl.load(scales + row, row < rows, other=1.0)[:, None]
    tl.store(y + row[:, None] * width + column[None, :], values.to(y.dtype.element_ty), inside)


def norm(x: Tensor, weight: Tensor, eps: float, offset: int) -> tuple[Tensor, Tensor]:
    """The normalised rows, and the inverse of each one's root mean square."""
    y, inverse = torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
    _by_rows(_norm, x, weight, y, inverse, *x.shape, eps, offset)
    return y, inverse


def norm_back(x: Tensor, weight: Tensor, dy: Tensor, inverse: Tensor, offset: int) -> Tensor:
    dx = torch.empty_like(x)
    _by_rows(_norm_back, x, weight, dy, inverse, dx, *x.shape, offset)
    return dx


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, back: bool) -> Tensor:
    """`x` is batch, tokens, heads, head size."""
    y, (batch, tokens, heads, size) = torch.empty_like(x), x.shape
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(size // 2)
    _launch(_rotate, (batch * tokens,), x, cos, sin, y, heads, size // 2, back, *blocks)
    return y


def gate(x: Tensor, up: Tensor, is_gelu: bool, d_gated: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The gated values; and given their gradient, which becomes the gate's, that of `up` too."""
    gated, back = torch.empty_like(x), d_gated is not None
    d_up = torch.empty_like(up) if back else gated
    grid = (triton.cdiv(x.numel(), _BLOCK),)
    _launch(_gate, grid, x, up, gated, d_gated if back else gated, d_up, x.numel(), is_gelu, back, _BLOCK, num_warps=8)
    return gated, d_up


def cast(x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Each row divided by its scale. The result is contiguous, so this transposes too."""
    y, grid = x.new_empty(x.shape, dtype=dtype), tuple(triton.cdiv(size, _TILE) for size in x.shape)
    _launch(_cast, grid, x, scales, y, *x.shape, *x.stride(), _TILE)
    return y


def _by_rows(kernel: Any, x: Tensor, *arguments: Any) -> None:
    width = triton.next_power_of_2(x.shape[1])
    rows = max(1, _BLOCK // width)
    _launch(kernel, (triton.cdiv(len(x), rows),), x, *arguments, rows, width, num_warps=8)


def _launch(kernel: Any, grid: tuple[int, ...], x: Tensor, *arguments: Any, **options: Any) -> None:
    with torch.cuda.device_of(x):  # Triton launches on the current GPU, and a split model has several
        kernel[grid](x, *arguments, **options)
