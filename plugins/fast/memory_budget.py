"""How much memory a rank has for activations, and how it holds on to it."""

from __future__ import annotations

import ctypes
import os
import platform

import torch

from recipes.core.trainer import RankState
from recipes.planning.activation_checkpointing import USABLE_SHARE
from recipes.system.memory import free_host_bytes

# The options of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def activation_budget(rank: RankState, device: torch.device) -> int:
    """Return the bytes that the layers' activations may take on a device, or 0 if the plan has no estimate.

    This is asked before the first step, so what that step will allocate is set aside.
    """
    memory = rank.run.plan.memory.value
    if memory is None:
        return 0
    coming = memory.gradients + memory.beside_layers
    has_state = getattr(rank.optimizer, "state", None) and not rank.run.plan.layout.uses_deepspeed
    if not has_state:
        coming += memory.optimizer
    return int(USABLE_SHARE[device.type] * free_bytes(device)) - coming


def free_bytes(device: torch.device) -> int:
    """Return the bytes that this rank could still allocate on a device. Ranks on a CPU share the host's equally."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        return int(min(free + torch.cuda.memory_reserved(device), allowed)) - torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return free_host_bytes() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def keep_freed_memory() -> None:
    """Have glibc keep the memory that is freed.

    It would hand each large tensor back to the kernel, and a CPU then spends a fifth of a step on page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_MMAP_MAX, 0)
        set_option(_M_TRIM_THRESHOLD, 2**31 - 1)
