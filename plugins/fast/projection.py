"""The arithmetic of LoRA layers that read one input, forward and backward.

    low_rank = scale * x @ A.T            y = x @ W.T + low_rank @ B.T

The layers' A matrices are stacked, so `x` is read once for all. A layer whose adapter is off or absent has rank 0.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from plugins.fast.frozen import FrozenLayers, Operand
from plugins.fast.matmul import matmul, matmul_into, matmul_to_fp32


class Adapter(NamedTuple):
    """One layer's LoRA matrices, the scale of their product, and the probability of dropout on their input."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float


class _Span(NamedTuple):
    """A run of columns of `low_rank` that are computed with the same scale and the same dropout mask."""

    columns: slice
    scale: float
    dropout: float


class Projection:
    """One call of LoRA layers on the same input, with their adapters as they were at the time of that call."""

    def __init__(self, frozen: FrozenLayers, adapters: Sequence[Adapter | None], *, decodes: bool = False) -> None:
        """`adapters` has an entry for each layer of `frozen`. With `decodes`, the input is one token of each row."""
        self._frozen = frozen
        self._decodes = decodes

        # These lists have an entry for each layer with an adapter.
        self._adapted_layers: list[int] = []
        self._ranks: list[int] = []
        self._layer_spans: list[_Span] = []
        self._a_weights: list[Tensor] = []
        self._b_weights: list[Tensor] = []
        start = 0
        for index, adapter in enumerate(adapters):
            if adapter is None:
                continue
            rank = len(adapter.a)
            self._adapted_layers.append(index)
            self._ranks.append(rank)
            self._layer_spans.append(_Span(slice(start, start + rank), adapter.scale, adapter.dropout))
            self._a_weights.append(adapter.a)
            self._b_weights.append(adapter.b)
            start += rank

        self.weights = self._a_weights + self._b_weights
        self._matmul_spans = _merged_if_alike(self._layer_spans)

    def empty_input(self, like: Tensor) -> Operand:
        """Allocate an input for `forward`, with as many rows as `like` and with room for the adapters' columns."""
        return Operand.empty(like, [self._frozen.input_width], sum(self._ranks))

    def empty_gradients(self, like: Tensor) -> Operand:
        """Allocate the outputs' gradients for `backward`, side by side and with room for the adapters' columns."""
        return Operand.empty(like, self._frozen.output_widths, sum(self._ranks))

    def forward(self, x: Operand) -> tuple[Sequence[Tensor], list[Tensor | None]]:
        """Return each layer's output, and the tensors other than `x` that must be saved for `backward`."""
        (values,) = x.pieces
        a, bs = self._cast_weights(values)
        low_rank = values.new_empty(len(values), len(a))
        masks = []
        for columns, scale, dropout in self._matmul_spans:
            if dropout:
                inputs, mask = torch.native_dropout(values, dropout, True)
            else:
                inputs = values
                mask = None
            matmul_into(low_rank[:, columns], inputs, a[columns].T, scale)
            masks.append(mask)

        outputs = self._frozen.forward(x, low_rank, bs, decodes=self._decodes)
        return outputs, [low_rank, a, *bs, *masks]

    def backward(
        self, dy: Operand, saved: Sequence[Tensor], *, needs_dx: bool = True
    ) -> tuple[Tensor | None, Callable[[Tensor], list[Tensor]]]:
        """Return the input's gradient, and a function that takes the input and returns the gradients of `weights`.

        `saved` is what `forward` returned. The second step is separate, so the caller can recompute the input first.
        """
        low_rank, a, *bs_and_masks = saved
        layer_count = len(self._frozen.output_widths)
        bs = bs_and_masks[:layer_count]
        masks = bs_and_masks[layer_count:]

        d_low_rank = torch.empty_like(low_rank)
        d_bs = []
        for index, (columns, scale, dropout) in zip(self._adapted_layers, self._layer_spans, strict=True):
            matmul_into(d_low_rank[:, columns], dy.pieces[index], bs[index], scale / (1 - dropout))
            d_bs.append(matmul_to_fp32(dy.pieces[index].T, low_rank[:, columns]))

        dx = None
        if needs_dx:
            dx = self._input_gradient(dy, d_low_rank, a, masks)

        def weight_gradients(x: Tensor) -> list[Tensor]:
            """Return the gradient of each adapter's A, which needs the input `x`, and then of each adapter's B."""
            d_as = []
            for span, mask in zip(self._matmul_spans, masks, strict=True):
                d_as.append(matmul_to_fp32(d_low_rank[:, span.columns].T, _masked(x, mask)))
            if len(d_as) == 1:  # one matmul served all layers
                return [*d_as[0].split(self._ranks), *d_bs]
            return d_as + d_bs

        return dx, weight_gradients

    def _input_gradient(self, dy: Operand, d_low_rank: Tensor, a: Tensor, masks: Sequence[Tensor | None]) -> Tensor:
        """Return the input's gradient, through both the frozen weights and the adapters."""
        if all(mask is None for mask in masks):
            return self._frozen.backward(dy, d_low_rank, a)

        # Under dropout each adapter's part needs its own mask, so the frozen weights go first, as if with rank 0.
        dx = self._frozen.backward(dy, d_low_rank[:, :0], a[:0])
        for span, mask in zip(self._matmul_spans, masks, strict=True):
            dx.add_(_masked(matmul(d_low_rank[:, span.columns], a[span.columns]), mask))
        return dx

    def _cast_weights(self, like: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the stacked As and each layer's B in the dtype of `like`. A layer with no adapter gets an empty B.

        All are copied in one launch, and anew for each call: a copy that outlived the call could go stale, and FSDP
        has the weights only during the call.
        """
        a = like.new_empty(sum(self._ranks), self._frozen.input_width)
        bs = [like.new_empty(width, 0) for width in self._frozen.output_widths]
        if not self._adapted_layers:
            return a, bs

        targets = list(a.split(self._ranks))
        sources = list(self._a_weights)
        for index, b in zip(self._adapted_layers, self._b_weights, strict=True):
            if b.dtype == like.dtype:
                bs[index] = b
            else:
                bs[index] = like.new_empty(b.shape)
                targets.append(bs[index])
                sources.append(b)
        torch._foreach_copy_(targets, sources)
        return a, bs


def _merged_if_alike(spans: list[_Span]) -> list[_Span]:
    """Return the spans that take one matmul each: a single span of all columns if possible, or else `spans` itself.

    Layers cannot share a matmul if their scales differ, or under dropout, where each layer sees another input.
    """
    if not spans:
        return spans
    first = spans[0]
    if any(span.dropout or span.scale != first.scale for span in spans):
        return spans
    return [_Span(slice(None), first.scale, first.dropout)]


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return `x` with zeros where dropout's mask is false. A mask of None stands for no dropout."""
    if mask is None:
        return x
    return x * mask
