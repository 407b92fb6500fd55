"""The types in which a run holds its frozen weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from recipes.core.config import Precision
from recipes.core.quantizer import Quantizer

if TYPE_CHECKING:
    import torch


def dtype_of(precision: Precision) -> torch.dtype:
    """Under fp8, all but the frozen matmuls is in bf16."""
    import torch

    return {"fp16": torch.float16, "fp32": torch.float32}.get(precision, torch.bfloat16)


@dataclass(frozen=True)
class Storage:
    precision: Precision
    quantizer: Quantizer
    double_quant: bool = True

    def round_trip(self, weight: torch.Tensor) -> torch.Tensor:
        return self.quantizer.round_trip(weight.to(dtype_of(self.precision)).contiguous(), self.double_quant)
