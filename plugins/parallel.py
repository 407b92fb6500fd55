"""Sets up DDP, and in every layout checks that the weights are where the layout says."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from recipes.core.errors import RunError
from recipes.core.plugin import Plugin
from recipes.core.run import Plan, Run

if TYPE_CHECKING:
    import torch
    from transformers import Trainer


class ParallelPlugin(Plugin):
    def trainer_arguments(self, run: Run) -> dict[str, Any]:
        if run.plan.parallel.value != "ddp":
            return {}
        defaults = {
            # Under PEFT the trainer would search the graph in every pass. Only a router leaves parameters unused.
            "ddp_find_unused_parameters": run.model.has_router,
            # Every rank loaded the same buffers, and a language model's do not change.
            "ddp_broadcast_buffers": False,
        }
        return {name: value for name, value in defaults.items() if name not in run.config.trainer_settings}

    def attach(self, trainer: Trainer, run: Run) -> None:
        def check() -> None:
            if wrong := list(misplaced(trainer.model, run.plan, trainer.args.device)):
                raise RunError(
                    f"under parallel={run.plan.parallel.value}, {wrong[0]}"
                    + (f", and so are {len(wrong) - 1} more" if wrong[1:] else "")
                    + ". A plugin may have moved or added it, or the layout's own plugin was removed."
                )

        trainer.when_ready.append(check)


def misplaced(model: torch.nn.Module, plan: Plan, device: torch.device) -> Iterator[str]:
    from torch.distributed.tensor import DTensor

    layout = plan.parallel.value
    allowed = {"cpu" if plan.offload and layout != "zero2" else _name(device)}
    if layout == "split":
        allowed = {f"cuda:{stage}" for stage in range(plan.placement.stages)}
    for name, parameter in model.named_parameters():
        part = parameter.to_local() if isinstance(parameter, DTensor) else getattr(parameter, "ds_tensor", parameter)
        if layout in ("fsdp", "zero3") and part is parameter:
            yield f"{name} is not sharded"
        elif _name(part.device) not in allowed:
            yield f"{name} is on {part.device}, not on {' or '.join(sorted(allowed))}"


def _name(device: torch.device) -> str:
    return f"cuda:{device.index or 0}" if device.type == "cuda" else device.type
