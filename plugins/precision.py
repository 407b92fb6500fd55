"""Computes in the planned precision, while trainable weights, and so the optimizer's state, stay in fp32."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from recipes.core.plugin import Plugin
from recipes.core.run import Run
from recipes.core.trainer import PluginTrainer
from recipes.models.storage import dtype_of

if TYPE_CHECKING:
    import torch


class PrecisionPlugin(Plugin):
    def trainer_arguments(self, run: Run) -> dict[str, Any]:
        precision = run.plan.precision.value
        return {"bf16": precision in ("bf16", "fp8"), "fp16": precision == "fp16"}

    def model_arguments(self, run: Run) -> dict[str, Any]:
        """Load weights that the optimizer updates in fp32, and all others in the type that the run computes in."""
        import torch

        # Such a layout casts layer by layer, since a cast at loading would give each rank a whole copy in host memory.
        if run.plan.layout.loads_on == "host" and not run.config.adapter.reads_base_weights:
            return {"dtype": "auto"}
        if run.config.adapter.enabled or run.plan.layout.uses_deepspeed:
            return {"dtype": compute_dtype(run)}
        return {"dtype": torch.float32}

    def adapt_model(self, model: torch.nn.Module, run: Run) -> torch.nn.Module:
        """Cast the trainable weights to fp32, except under DeepSpeed, which keeps fp32 copies in its optimizer."""
        import torch

        if run.plan.layout.loads_on == "host":
            return model
        dtype = compute_dtype(run) if run.plan.layout.uses_deepspeed else torch.float32
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.to(dtype)
        return model

    def attach(self, trainer: PluginTrainer, run: Run) -> None:
        """Turn autocast's cache off, and give fp16 on a CPU the autocast and the loss scaler that a GPU gets."""
        import torch
        from accelerate.utils import AutocastKwargs

        plan = run.plan
        # The cache would keep a 16-bit copy of every trained weight, also of the checkpointed layers.
        trainer.accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)
        if plan.precision.value == "fp16" and plan.placement.kind == "cpu" and not plan.layout.uses_deepspeed:
            # torch has both for the CPU, but accelerate would train in plain fp16 there.
            trainer.accelerator.native_amp = True
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu")


def compute_dtype(run: Run) -> torch.dtype:
    """Return the type that the run's matmuls take."""
    return dtype_of(run.plan.precision.value)
