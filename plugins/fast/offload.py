"""Keeps the inputs of checkpointed layers in host memory. Each travels on a second stream while a layer computes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint


@dataclass
class _Parked:
    host: Tensor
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
        self._travelling: Tensor | None = None

    def checkpoint(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with saved_tensors_hooks(self._park, self._fetch):
            return checkpoint(function, *arguments, **options)

    def end_forward(self) -> None:
        self._finish_copy()
        self._last = None

    def _park(self, tensor: Tensor) -> _Parked | Tensor:
        if not tensor.is_cuda:
            return tensor
        self._last = _Parked(torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True), self._last)
        self._start_copy(self._last.host, tensor.detach())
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
            parked.fetched = torch.empty_like(parked.host, device=self._copying.device)
            self._start_copy(parked.fetched, parked.host)

    def _start_copy(self, target: Tensor, source: Tensor) -> None:
        self._finish_copy()
        self._copying.wait_stream(self._computing)
        with torch.cuda.stream(self._copying):
            target.copy_(source, non_blocking=True)
        self._travelling = source if source.is_cuda else target

    def _finish_copy(self) -> None:
        """It is the GPU that waits here, not the host."""
        self._computing.wait_stream(self._copying)
        self._travelling = None
