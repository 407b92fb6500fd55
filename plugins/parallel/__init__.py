"""The layouts. Each file describes its own, and has the plugin that sets it up.

This one has the two that the trainer knows by itself, and checks in every layout that the weights are where it says.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from recipes.compat.models import local_shard
from recipes.core.errors import RunError
from recipes.core.layout import ParallelLayout
from recipes.core.plugin import Plugin
from recipes.core.run import Plan, Run
from recipes.core.trainer import PluginTrainer

if TYPE_CHECKING:
    import torch

SINGLE = ParallelLayout("single", "one device", needs_group=False)
DDP = ParallelLayout(
    "ddp",
    "a whole copy of the model on each rank",
    on_one_device="single",
    if_too_large="fsdp",
    has_buckets=True,
    splits_rows=True,
)


class ParallelPlugin(Plugin):
    provides = (SINGLE, DDP)

    def trainer_arguments(self, run: Run) -> dict[str, Any]:
        """Return DDP's options that save time, unless the user has set them."""
        if run.plan.layout != DDP:
            return {}
        defaults = {
            # Under PEFT the trainer would search the graph each time. Only a router leaves parameters unused.
            "ddp_find_unused_parameters": run.model.has_router,
            # Every rank loaded the same buffers, and a language model's do not change.
            "ddp_broadcast_buffers": False,
        }
        return {name: value for name, value in defaults.items() if name not in run.config.trainer_settings}

    def attach(self, trainer: PluginTrainer, run: Run) -> None:
        """Have the weights' places checked once the model can run, and keep a single rank out of DDP."""
        from recipes.compat.ddp import keep_out_of_ddp

        trainer.when_ready.append(lambda: _check_places(trainer.model, run.plan, trainer.args.device))
        # A launcher gives even one rank a process group. DDP would then keep a second copy of the gradients.
        if run.plan.layout == SINGLE and trainer.accelerator.distributed_type != "NO":
            keep_out_of_ddp(trainer)


def misplaced(model: torch.nn.Module, plan: Plan, device: torch.device) -> Iterator[str]:
    """Yield a description of each parameter that is not sharded, or not on the device, as the layout says."""
    if plan.layout.spans_devices:
        allowed = {f"cuda:{stage}" for stage in range(plan.placement.stages)}
    elif plan.offload and plan.layout.shards_weights:
        allowed = {"cpu"}
    else:
        allowed = {_name(device)}

    for name, parameter in model.named_parameters():
        part = local_shard(parameter)
        if plan.layout.shards_weights and part is parameter:
            yield f"{name} is not sharded"
        elif _name(part.device) not in allowed:
            yield f"{name} is on {part.device}, not on {' or '.join(sorted(allowed))}"


def _check_places(model: torch.nn.Module, plan: Plan, device: torch.device) -> None:
    """Raise `RunError` if any parameter is not where the layout says."""
    wrong = list(misplaced(model, plan, device))
    if not wrong:
        return
    trouble = f"under parallel={plan.parallel.value}, {wrong[0]}"
    if len(wrong) > 1:
        trouble += f", and so are {len(wrong) - 1} more"
    raise RunError(f"{trouble}. A plugin may have moved or added it, or the layout's own plugin was removed.")


def _name(device: torch.device) -> str:
    """Return a device's name, always with an index for CUDA and never with one for others."""
    if device.type == "cuda":
        return f"cuda:{device.index or 0}"
    return device.type
