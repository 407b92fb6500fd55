"""How much memory a rank has for activations, and how it holds on to it."""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Iterable

import torch
from torch import nn

from recipes.core.recomputing import USABLE_SHARE, free_host_bytes

_HEAD_BYTES = 768 << 20  # the tiles of TRL's fused head, and a weight that is unpacked
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_STATES_PER_WEIGHT = 3  # its gradient, and Adam's two moments


def room_for_activations(model: nn.Module, layers: list[nn.Module], device: torch.device) -> int:
    """Asked before the first step, so what that step will allocate for good is set aside."""
    parameters = list(model.parameters())
    held = [getattr(parameter, "_local_tensor", parameter) for parameter in parameters if parameter.requires_grad]
    coming = _STATES_PER_WEIGHT * _size(part for part in held if part.device == device)
    if any(hasattr(parameter, "_local_tensor") for parameter in parameters):
        # FSDP holds two layers whole, and all that is outside the layers, with their gradients.
        each = [_size(layer.parameters()) for layer in layers]
        coming += 2 * (2 * max(each) + _size(parameters) - sum(each))
    return int(USABLE_SHARE[device.type] * free_bytes(device)) - coming - _HEAD_BYTES


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        return int(min(free + torch.cuda.memory_reserved(device), allowed)) - torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return free_host_bytes() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and a CPU then spends a fifth of a step on page faults."""
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_MMAP_MAX, 0)
        set_option(_M_TRIM_THRESHOLD, 2**31 - 1)


def _size(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
