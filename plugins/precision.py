"""Computes in the planned precision, while trainable weights, and so the optimizer's state, stay in fp32."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from recipes.core.plugin import Plugin
from recipes.core.run import Run
from recipes.models.storage import dtype_of

if TYPE_CHECKING:
    import torch
    from transformers import Trainer


class PrecisionPlugin(Plugin):
    def trainer_arguments(self, run: Run) -> dict[str, Any]:
        return {"bf16": run.plan.precision.value in ("bf16", "fp8"), "fp16": run.plan.precision.value == "fp16"}

    def model_arguments(self, run: Run) -> dict[str, Any]:
        import torch

        # Such a layout casts layer by layer, since a cast at loading would give each rank a whole copy in host memory.
        if run.plan.layout.loads_on == "host" and not run.config.adapter.reads_base_weights:
            return {"dtype": "auto"}
        is_frozen = run.config.adapter.enabled or run.plan.uses_deepspeed
        return {"dtype": compute_dtype(run) if is_frozen else torch.float32}

    def adapt_model(self, model: torch.nn.Module, run: Run) -> torch.nn.Module:
        if run.plan.layout.loads_on == "host":
            return model
        for parameter in model.parameters():
            if parameter.requires_grad:  # DeepSpeed keeps the fp32 weights in its optimizer
                parameter.data = (
                    parameter.data.to(compute_dtype(run)) if run.plan.uses_deepspeed else parameter.data.float()
                )
        return model

    def attach(self, trainer: Trainer, run: Run) -> None:
        import torch
        from accelerate.utils import AutocastKwargs

        # Its cache would keep a 16-bit copy of every trained weight, also of the checkpointed layers.
        trainer.accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)
        if run.plan.precision.value == "fp16" and run.plan.placement.kind == "cpu" and not run.plan.uses_deepspeed:
            # torch has autocast and a loss scaler for the CPU, but accelerate would train in plain fp16 there.
            trainer.accelerator.native_amp, trainer.accelerator.scaler = True, torch.amp.GradScaler("cpu")


def compute_dtype(run: Run) -> torch.dtype:
    return dtype_of(run.plan.precision.value)
