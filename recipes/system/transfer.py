"""Sends a batch to its device, and reads it on the host again, without waiting for a GPU to finish its queue."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the tensor on the device. A copy from the host to a GPU does not wait, and remembers its original."""
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device)
    copy = tensor.contiguous().pin_memory().to(device, non_blocking=True)
    copy.host_original = tensor, copy._version  # torch raises the version at each change in place
    return copy


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor on the host. For an unchanged copy from `to_device`, that is the original, at no cost.

    This waits for the GPU only if the tensor was made or changed there, as by a user's plugin.
    """
    original, version = getattr(tensor, "host_original", (None, None))
    if original is not None and version == tensor._version:
        return original
    return tensor.cpu()
