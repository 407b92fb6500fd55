"""How much memory a rank has for activations, and how it holds on to it."""

from __future__ import annotations

import ctypes
import os
import platform
from typing import Any

import torch

from recipes.core.run import Plan
from recipes.planning.activation_checkpointing import USABLE_SHARE
from recipes.system.memory import free_host_bytes

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def activation_budget(trainer: Any, plan: Plan, device: torch.device) -> int:
    """Asked before the first step, so what that step will allocate is set aside. Without an estimate there is none."""
    if (memory := plan.memory.value) is None:
        return 0
    has_state = bool(getattr(trainer.optimizer, "state", None)) and not plan.uses_deepspeed
    coming = memory.gradients + memory.optimizer * (not has_state) + memory.beside_layers
    return int(USABLE_SHARE[device.type] * free_bytes(device)) - coming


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
