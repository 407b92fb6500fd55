"""Sends a batch to its device, and reads it on the host again, without waiting for a GPU to finish its queue."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device)
    copy = tensor.contiguous().pin_memory().to(device, non_blocking=True)
    copy.host_original = tensor, copy._version
    return copy


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """It waits only for a tensor that was made or changed on the device, as by a user's plugin."""
    original, version = getattr(tensor, "host_original", (None, None))
    return original if original is not None and version == tensor._version else tensor.cpu()
