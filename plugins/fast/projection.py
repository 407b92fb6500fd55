"""The arithmetic of LoRA layers that read one input, forward and backward.

    narrow = scale * x @ A.T            y = x @ W.T + narrow @ B.T

Their As are stacked, so `x` is read once for all. A layer whose adapter is off, or that has none, has rank 0.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from plugins.fast.frozen import Frozen, Operand
from plugins.fast.matmul import matmul, matmul_into, matmul_to_fp32


class Adapter(NamedTuple):
    a: Tensor
    b: Tensor
    scale: float
    dropout: float


class _Span(NamedTuple):
    """Columns of `narrow`."""

    columns: slice
    scale: float
    dropout: float


class Projection:
    """One call, with the adapters as they were then."""

    def __init__(self, frozen: Frozen, adapters: Sequence[Adapter | None], *, decodes: bool = False) -> None:
        self._decodes = decodes
        self._frozen, self._ranks = frozen, [len(one.a) if one else 0 for one in adapters]
        self._adapted = [index for index, one in enumerate(adapters) if one]
        self.weights = [one.a for one in adapters if one] + [one.b for one in adapters if one]
        edges = itertools.pairwise(itertools.accumulate([0, *self._ranks]))
        self._own = [
            _Span(slice(*ends), one.scale, one.dropout) for ends, one in zip(edges, adapters, strict=True) if one
        ]
        # The spans that take one matmul each. Under dropout, every layer sees another input.
        are_alike = all(not span.dropout and span.scale == self._own[0].scale for span in self._own)
        self._spans = [span._replace(columns=slice(None)) for span in self._own[:1]] if are_alike else self._own

    def empty_input(self, like: Tensor) -> Operand:
        return Operand.empty(like, [self._frozen.inputs], sum(self._ranks))

    def empty_gradients(self, like: Tensor) -> Operand:
        return Operand.empty(like, self._frozen.widths, sum(self._ranks))

    def forward(self, x: Operand) -> tuple[Sequence[Tensor], list[Tensor | None]]:
        """Each layer's result, and what the backward pass needs beside `x`."""
        (values,), masks = x.pieces, []
        a, bs = self._cast_weights(values)
        narrow = values.new_empty(len(values), len(a))
        for columns, scale, dropout in self._spans:
            inputs, mask = torch.native_dropout(values, dropout, True) if dropout else (values, None)
            matmul_into(narrow[:, columns], inputs, a[columns].T, scale)
            masks.append(mask)
        return self._frozen.forward(x, narrow, bs, decodes=self._decodes), [narrow, a, *bs, *masks]

    def backward(
        self, dy: Operand, kept: Sequence[Tensor], *, needs_dx: bool = True
    ) -> tuple[Tensor | None, Callable[[Tensor], list[Tensor]]]:
        """The input's gradient, and a function from the input to the gradients of `weights`."""
        narrow, a, *rest = kept
        bs, masks = rest[: len(self._ranks)], rest[len(self._ranks) :]
        d_narrow, d_bs, dx = torch.empty_like(narrow), [], None
        for index, (columns, scale, dropout) in zip(self._adapted, self._own, strict=True):
            matmul_into(d_narrow[:, columns], dy.pieces[index], bs[index], scale / (1 - dropout))
            d_bs.append(matmul_to_fp32(dy.pieces[index].T, narrow[:, columns]))
        if needs_dx and all(mask is None for mask in masks):
            dx = self._frozen.backward(dy, d_narrow, a)
        elif needs_dx:
            dx = self._frozen.backward(dy, d_narrow[:, :0], a[:0])
            for span, mask in zip(self._spans, masks, strict=True):
                dx.add_(_masked(matmul(d_narrow[:, span.columns], a[span.columns]), mask))

        def of_weights(x: Tensor) -> list[Tensor]:
            each = zip(self._spans, masks, strict=True)
            d_as = [matmul_to_fp32(d_narrow[:, span.columns].T, _masked(x, mask)) for span, mask in each]
            return [*(d_as[0].split([*filter(None, self._ranks)]) if len(d_as) == 1 else d_as), *d_bs]

        return dx, of_weights

    def _cast_weights(self, like: Tensor) -> tuple[Tensor, list[Tensor]]:
        """In one launch. A copy that outlived the call could go stale, and FSDP has the weights only during it."""
        a = like.new_empty(sum(self._ranks), self._frozen.inputs)
        bs = [like.new_empty(width, 0) for width in self._frozen.widths]
        copies = list(zip(a.split([*filter(None, self._ranks)]), self.weights, strict=False)) if len(a) else []
        for index, b in zip(self._adapted, self.weights[len(self._adapted) :], strict=True):
            bs[index] = b if b.dtype == like.dtype else like.new_empty(b.shape)
            copies += [(bs[index], b)] * (bs[index] is not b)
        if copies:
            torch._foreach_copy_(*map(list, zip(*copies, strict=True)))
        return a, bs


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask
