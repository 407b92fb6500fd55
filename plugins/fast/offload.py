"""Keeps the inputs of checkpointed layers in host memory. Each travels on a second stream while a layer computes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

# torch rounds each pinned allocation up to a power of two, and reuses it only for that size. Pieces of one such size
# waste almost nothing, and serve micro-batches of any length.
_PIECE_BYTES = 1 << 24


@dataclass
class _Parked:
    pieces: list[Tensor]  # in pinned host memory
    shape: torch.Size
    before: _Parked | None  # which the backward pass needs next
    fetched: Tensor | None = None


class Offload:
    """For one GPU.

    Memory belongs to the computing stream. So a copy starts once that stream is done with it, and the tensor is held
    until that stream has waited for the copy.
    """

    def __init__(self, device: torch.device) -> None:
        self._copying, self._computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)
        self._last: _Parked | None = None
        self._travelling: list[Tensor] = []

    def checkpoint(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with saved_tensors_hooks(self._park, self._fetch):
            return checkpoint(function, *arguments, **options)

    def end_forward(self) -> None:
        self._finish_copy()
        self._last = None

    def _park(self, tensor: Tensor) -> _Parked | Tensor:
        if not tensor.is_cuda:
            return tensor
        on_gpu = _pieces_of(tensor.detach().contiguous())
        on_host = [torch.empty(len(piece), dtype=piece.dtype, pin_memory=True) for piece in on_gpu]
        self._start_copy(on_host, on_gpu)
        self._last = _Parked(on_host, tensor.shape, self._last)
        return self._last

    def _fetch(self, parked: _Parked | Tensor) -> Tensor:
        if isinstance(parked, Tensor):
            return parked
        self._send_back(parked)
        self._finish_copy()
        self._send_back(parked.before)
        tensor, parked.fetched = parked.fetched, None
        return tensor

    def _send_back(self, parked: _Parked | None) -> None:
        if parked and parked.fetched is None:
            parked.fetched = torch.empty(parked.shape, dtype=parked.pieces[0].dtype, device=self._copying.device)
            self._start_copy(_pieces_of(parked.fetched), parked.pieces)

    def _start_copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        self._finish_copy()
        self._copying.wait_stream(self._computing)
        with torch.cuda.stream(self._copying):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._travelling = sources if sources[0].is_cuda else targets

    def _finish_copy(self) -> None:
        """It is the GPU that waits here, not the host."""
        self._computing.wait_stream(self._copying)
        self._travelling = []


def _pieces_of(tensor: Tensor) -> list[Tensor]:
    """Cut a contiguous tensor into flat views, each of `_PIECE_BYTES` but the last."""
    return list(tensor.view(-1).split(_PIECE_BYTES // tensor.itemsize))
