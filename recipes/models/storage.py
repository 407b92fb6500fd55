"""The number formats in which a run holds its frozen weights, and what rounding to them loses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from recipes.core.config import Precision
from recipes.core.quantizer import Quantizer

if TYPE_CHECKING:
    import torch


def dtype_of(precision: Precision) -> torch.dtype:
    """Return the torch dtype for a precision. Under fp8 that is bf16, in which all but the frozen matmuls are done."""
    import torch

    if precision == "fp16":
        return torch.float16
    if precision == "fp32":
        return torch.float32
    return torch.bfloat16


@dataclass(frozen=True)
class Storage:
    """How a run held its frozen weights: their precision, and the quantizer that was applied on top of it."""

    precision: Precision
    quantizer: Quantizer
    double_quant: bool = True

    def round_trip(self, weight: torch.Tensor) -> torch.Tensor:
        """Return the weight as training saw it: cast to the precision, quantized, and dequantized again."""
        return self.quantizer.round_trip(weight.to(dtype_of(self.precision)).contiguous(), self.double_quant)


def update_after_rounding(before: torch.Tensor, after: torch.Tensor, dtype: torch.dtype) -> tuple[float, float]:
    """Return how much of the update `after - before` is left once both are rounded to `dtype`, and how large it was.

    Both figures are dot products with the exact update, so their ratio is the share that survives. A change far below a
    weight's last digit is lost altogether, and DPO's changes are small.
    """
    update = (after - before).flatten()
    rounded = (after.to(dtype).float() - before.to(dtype).float()).flatten()
    return float(update @ rounded), float(update @ update)
