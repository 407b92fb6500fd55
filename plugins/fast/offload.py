"""Keeps the inputs of checkpointed layers in host memory. Each is copied on a second stream while a layer computes."""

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
class _Offloaded:
    """A tensor that was saved for the backward pass and moved to host memory."""

    pieces: list[Tensor]  # flat, in pinned host memory
    shape: torch.Size
    previous: _Offloaded | None  # the tensor that was offloaded before this one, and so is needed after it
    on_gpu: Tensor | None = None  # set once the copy back to the GPU has started


class Offload:
    """Moves the saved inputs of one GPU's checkpointed layers to the host, and back just before they are needed.

    GPU memory belongs to the compute stream. So a copy starts only once that stream is done with the memory, and the
    tensor is held until that stream has waited for the copy.
    """

    def __init__(self, device: torch.device) -> None:
        self._copy_stream = torch.cuda.Stream(device)
        self._compute_stream = torch.cuda.current_stream(device)
        self._last_offloaded: _Offloaded | None = None
        self._held_during_copy: list[Tensor] = []

    def checkpoint(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call torch's `checkpoint`, and keep the inputs that it saves in host memory."""
        with saved_tensors_hooks(self._offload, self._restore):
            return checkpoint(function, *arguments, **options)

    def end_forward(self) -> None:
        """Finish the last copy of a forward pass, and make the next pass start a new chain of offloaded tensors."""
        self._finish_copy()
        self._last_offloaded = None

    def _offload(self, tensor: Tensor) -> _Offloaded | Tensor:
        """Start copying a saved tensor to the host, and return what autograd should keep in its place."""
        if not tensor.is_cuda:
            return tensor
        on_gpu = _pieces_of(tensor.detach().contiguous())
        on_host = [torch.empty(len(piece), dtype=piece.dtype, pin_memory=True) for piece in on_gpu]
        self._start_copy(on_host, on_gpu)
        self._last_offloaded = _Offloaded(on_host, tensor.shape, previous=self._last_offloaded)
        return self._last_offloaded

    def _restore(self, saved: _Offloaded | Tensor) -> Tensor:
        """Return a saved tensor on the GPU, and start fetching the tensor that the backward pass will need next."""
        if isinstance(saved, Tensor):
            return saved
        self._start_fetching(saved)
        self._finish_copy()
        self._start_fetching(saved.previous)

        tensor = saved.on_gpu
        saved.on_gpu = None
        return tensor

    def _start_fetching(self, saved: _Offloaded | None) -> None:
        """Start copying an offloaded tensor back to the GPU, unless that copy has already started."""
        if saved is None or saved.on_gpu is not None:
            return
        saved.on_gpu = torch.empty(saved.shape, dtype=saved.pieces[0].dtype, device=self._copy_stream.device)
        self._start_copy(_pieces_of(saved.on_gpu), saved.pieces)

    def _start_copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        """Queue a copy in either direction on the copy stream, after all work that the compute stream has so far."""
        self._finish_copy()
        self._copy_stream.wait_stream(self._compute_stream)
        with torch.cuda.stream(self._copy_stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._held_during_copy = sources if sources[0].is_cuda else targets

    def _finish_copy(self) -> None:
        """Make the compute stream wait for the copy under way, and release its GPU tensors. The host does not wait."""
        self._compute_stream.wait_stream(self._copy_stream)
        self._held_during_copy = []


def _pieces_of(tensor: Tensor) -> list[Tensor]:
    """Cut a contiguous tensor into flat views, each of `_PIECE_BYTES` but the last."""
    return list(tensor.view(-1).split(_PIECE_BYTES // tensor.itemsize))
