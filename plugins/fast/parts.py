"""The parts that can be on or off. Each is put in place once, and asks at every call whether it is on."""

from __future__ import annotations

import functools
import importlib
from enum import StrEnum
from typing import Any


class Part(StrEnum):
    """In the order in which they are tried."""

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


Parts = set[Part]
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
    """Why a part cannot serve this run."""


@functools.cache
def kernels() -> Any:
    """Imported late, since Triton may be absent."""
    return importlib.import_module("plugins.fast.kernels")
