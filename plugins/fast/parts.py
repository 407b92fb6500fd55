"""The parts of the fast path. Each is put in place once, and asks at every call whether it is on."""

from __future__ import annotations

import functools
import importlib
from enum import StrEnum
from typing import Any


class Part(StrEnum):
    """An optimization that can be on or off. The check at start-up tries them in this order."""

    PADDING_FREE = "padding-free"
    ATTENTION = "attention by row"
    FLASH = "flash attention"
    EFFICIENT = "memory-efficient attention"
    RECURRENT = "recurrent kernels"
    SHARED = "shared prompts"
    LORA = "fused LoRA"
    KERNELS = "Triton kernels"
    TILES = "tiled MLP"
    CONTEXT = "context parallelism"
    FP8 = "FP8 matmuls"


# The parts that are on. A run has one such set, which all its wrappers share, so changing it switches them at once.
Parts = set[Part]
# For each part that builds on another, that other part.
NEEDS = {
    Part.ATTENTION: Part.PADDING_FREE,
    Part.FLASH: Part.ATTENTION,
    Part.EFFICIENT: Part.ATTENTION,
    Part.RECURRENT: Part.PADDING_FREE,
    Part.SHARED: Part.ATTENTION,
    Part.CONTEXT: Part.ATTENTION,
    Part.FP8: Part.LORA,
}
# A run that has no use for one of these does not list it.
SITUATIONAL = {Part.EFFICIENT, Part.RECURRENT, Part.TILES, Part.CONTEXT}


class DoesNotApply(Exception):
    """Raised when a part cannot serve this run. The message is the reason, which the user sees."""


@functools.cache
def kernels() -> Any:
    """Return the module of Triton kernels. It is imported only when needed, since Triton may be absent."""
    return importlib.import_module("plugins.fast.kernels")
