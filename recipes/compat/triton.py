"""Finds out whether Triton can run on a GPU, and where it cannot, has TRL and torch do without it.

Both take Triton for usable once it is installed. But it builds its launcher with a C compiler and Python's headers,
which slim CUDA images lack.
"""

from __future__ import annotations

import functools

import torch
from trl.kernels import chunked_logprob
from trl.trainer import utils

from recipes.core.errors import first_line, is_lack_of_memory


@functools.cache
def avoid_broken_triton(device: torch.device) -> str | None:
    """If Triton fails on this device, turn it off in TRL and torch for the rest of the process, and return why."""
    if device.type != "cuda":
        return None
    reason = _why_triton_fails(device)
    if reason is None:
        return None
    chunked_logprob._TRITON_AVAILABLE = False
    utils.is_triton_available = lambda: False
    if hasattr(torch.backends, "python_native"):  # from torch 2.13 on, some of its own operations use Triton
        torch.backends.python_native.triton.disable()
    return reason


def _why_triton_fails(device: torch.device) -> str | None:
    """Run the smallest Triton kernel on the device. Return the start of the error if that fails, or else None."""
    try:
        from recipes.compat.triton_trial import write_one

        cell = torch.zeros(1, device=device)
        with torch.cuda.device_of(cell):
            write_one[(1,)](cell)
    except Exception as error:  # from the import, the compiler, the driver, or a GPU that Triton does not support
        if is_lack_of_memory(error):
            raise
        return first_line(error)[:200].rstrip(".")
    return None
