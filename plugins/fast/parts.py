"""The parts that can be on or off. Each is put in place once, and asks at every call whether it is on."""

from __future__ import annotations

from enum import StrEnum


class Part(StrEnum):
    """In the order in which they are tried."""

    FLAT = "flat passes"
    ATTENTION = "attention by row"
    FLASH = "flash attention"
    SHARED = "shared prompts"
    LORA = "fused LoRA"
    KERNELS = "Triton kernels"
    FP8 = "FP8 matmuls"


Parts = set[Part]
NEEDS = {Part.ATTENTION: Part.FLAT, Part.FLASH: Part.ATTENTION, Part.SHARED: Part.ATTENTION, Part.FP8: Part.LORA}


class DoesNotApply(Exception):
    """Why a part cannot serve this run."""
