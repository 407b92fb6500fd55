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


def update_after_rounding(before: torch.Tensor, after: torch.Tensor, dtype: torch.dtype) -> tuple[float, float]:
    """How much of the update from `before` to `after` is left once both are rounded to `dtype`, and how much it was.

    Both figures are products with the exact update, so their ratio is the share that survives. A change far below a
    weight's last digit is lost altogether, and DPO's changes are small.
    """
    update = (after - before).flatten()
    rounded = (after.to(dtype).float() - before.to(dtype).float()).flatten()
    return float(update @ rounded), float(update @ update)
