"""Computes in the planned precision, while trainable weights, and so the optimizer's state, stay in fp32."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from recipes.core.plugin import Plugin
from recipes.core.run import Run

if TYPE_CHECKING:
    import torch


class PrecisionPlugin(Plugin):
    def trainer_arguments(self, run: Run) -> dict[str, Any]:
        return {name: run.plan.precision.value == name for name in ("bf16", "fp16")}

    def model_arguments(self, run: Run) -> dict[str, Any]:
        import torch

        return {"dtype": compute_dtype(run) if run.config.adapter.enabled else torch.float32}

    def adapt_model(self, model: torch.nn.Module, run: Run) -> torch.nn.Module:
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        return model


def compute_dtype(run: Run) -> torch.dtype:
    import torch

    return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[run.plan.precision.value]
