"""`parallel=zero2` shards gradients and optimizer state, and `zero3` the weights too, through DeepSpeed."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes.compat.models import causal_model
from recipes.core.config import Config
from recipes.core.layout import ParallelLayout
from recipes.core.plugin import Plugin
from recipes.core.quantizer import Quantizer
from recipes.core.run import Run
from recipes.core.trainer import PluginTrainer

if TYPE_CHECKING:
    from torch import Tensor, nn
    from transformers import TrainerCallback


class _Zero(ParallelLayout):
    def problems(self, config: Config, quantizer: Quantizer, precision: str | None, offload: bool) -> Iterator[str]:
        """Yield what no sharded layout can work with, and what only DeepSpeed cannot, each with its fix."""
        asked = f"parallel={self.name}"
        if importlib.util.find_spec("deepspeed") is None:
            yield f"{asked} needs DeepSpeed. Install it with `pip install deepspeed`, or use parallel=fsdp."
        yield from super().problems(config, quantizer, precision, offload)
        if self.shards_weights and quantizer.quantizes and quantizer.can_shard:
            fix = "Use parallel=fsdp, or quantization=none."
            yield f"{asked} cannot shard {quantizer.name.upper()} weights as they load. {fix}"


ZERO2 = _Zero("zero2", "gradients and optimizer state are sharded", "zero", shards_optimizer=True, uses_deepspeed=True)
ZERO3 = replace(
    ZERO2, name="zero3", meaning=f"weights, {ZERO2.meaning}", shards_weights=True, gathers_on_call=True, loads_on="own"
)
_STAGES: dict[ParallelLayout, int] = {ZERO2: 2, ZERO3: 3}


class ZeroPlugin(Plugin):
    provides = (ZERO2, ZERO3)

    def trainer_arguments(self, run: Run) -> dict[str, Any]:
        """Have DeepSpeed join the process group, and return its config for the layout's stage."""
        stage = _STAGES.get(run.plan.layout)
        if stage is None:
            return {}
        import deepspeed

        # On a CPU, DeepSpeed would first compile an all-reduce that only its inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # ZeRO-3 shards while the model loads, so DeepSpeed must have adopted the process group by then.
        backend = "nccl" if run.plan.placement.gpus else "gloo"
        deepspeed.init_distributed(backend, auto_mpi_discovery=False)
        return {"deepspeed": deepspeed_config(stage, run)}

    def attach(self, trainer: PluginTrainer, run: Run) -> None:
        """Tell the trainer how to save a model that DeepSpeed has sharded, and add what ZeRO needs to run it."""
        if run.plan.layout in _STAGES:
            trainer.shards = ZeroShards()
            if not run.folder_is_shared and trainer.args.should_save:
                trainer.add_callback(_completing_checkpoints())
        if run.plan.layout == ZERO3:
            trainer.when_ready.insert(0, lambda: _gather_head_with_model(trainer.model))


def _completing_checkpoints() -> TrainerCallback:
    """Return a callback that adds an empty file to this node's checkpoint for each rank of another node.

    On resuming, DeepSpeed counts every rank's file on every node, although each rank reads only its own.
    """
    from transformers import TrainerCallback

    class AddStandIns(TrainerCallback):
        def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            own = next(Path(args.output_dir, f"checkpoint-{state.global_step}").glob("*/*_optim_states.pt"))
            for rank in range(args.world_size):
                own.with_name(re.sub(r"pp_rank_\d+", f"pp_rank_{rank}", own.name)).touch()
            own.parent.with_name("latest").write_text(own.parent.name, encoding="utf-8")

    return AddStandIns()


def _gather_head_with_model(model: nn.Module) -> None:
    """Have ZeRO-3 gather the head's weights whenever the model is called.

    TRL's fused head would gather them by hand, which fails while ZeRO-3 is prefetching them.
    """
    import deepspeed

    owner = causal_model(model)
    for parameter in model.get_output_embeddings().parameters():
        deepspeed.zero.register_external_parameter(owner, parameter)


def deepspeed_config(stage: int, run: Run) -> dict[str, Any]:
    """Return DeepSpeed's config. transformers fills in each "auto" from its arguments and the model's width."""
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": "auto"}
    if stage == 3:
        zero |= {"stage3_prefetch_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"}
    if run.plan.offload:
        to_host = {"device": "cpu", "pin_memory": bool(run.plan.placement.gpus)}
        zero["offload_optimizer"] = to_host
        if stage == 3:
            zero["offload_param"] = to_host
    return {
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # the run's own optimizer, so that offloading changes no result
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto", "initial_scale_power": 16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "checkpoint": {"use_node_local_storage": not run.folder_is_shared},
        "gradient_clipping": "auto",
        "gradient_accumulation_steps": "auto",
        "train_micro_batch_size_per_gpu": "auto",
    }


class ZeroShards:
    """The `Shards` of a model whose weights or optimizer state DeepSpeed has sharded."""

    def gather(self, parameter: nn.Parameter) -> Tensor:
        import deepspeed

        if parameter.requires_grad:  # in 16 bits, the model holds only a rounded copy of the optimizer's weights
            return deepspeed.utils.safe_get_full_fp32_param(parameter)
        with deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().clone()

    def assign(self, parameter: nn.Parameter, whole: Tensor) -> None:
        import deepspeed

        deepspeed.utils.safe_set_full_fp32_param(parameter, whole.to(parameter.device))
        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):  # the copy that the model computes with
            parameter.data.copy_(whole)
