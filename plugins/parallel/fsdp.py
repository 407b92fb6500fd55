"""`parallel=fsdp`: every rank keeps a slice of each weight, gradient and optimizer state, through torch's FSDP2.

Each rank maps the model's files into memory, which copies nothing and is shared between ranks. Then one layer at a
time goes to the device, is cast and quantized there, and is cut down to the rank's slice. Sharding here rather than
through accelerate, which would silently run DDP on a CPU, gives CPU ranks the very code that GPUs run.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from plugins.precision import compute_dtype
from recipes.compat.models import repeated_layers
from recipes.core.config import Config
from recipes.core.errors import RunError
from recipes.core.layout import ParallelLayout
from recipes.core.plugin import Plugin
from recipes.core.quantizer import Quantizer
from recipes.core.run import Run
from recipes.models.experts import packed_stacks
from recipes.models.towers import frozen_towers, text_modules

if TYPE_CHECKING:
    from torch import Tensor, nn
    from transformers import Trainer


class _Fsdp(ParallelLayout):
    def problems(self, config: Config, quantizer: Quantizer, precision: str | None, offload: bool) -> Iterator[str]:
        yield from super().problems(config, quantizer, precision, offload)
        if quantizer.quantizes and quantizer.can_shard and config.adapter.reads_base_weights:
            weights = f"{quantizer.name.upper()} weights"
            yield f"under parallel=fsdp, {weights} take plain LoRA only. Use adapter=lora with its default start."
        if config.trainer_settings.get("use_vllm"):  # TRL gathers only the shards of accelerate's own FSDP
            yield "parallel=fsdp cannot hand its weights to vLLM. Use parallel=ddp, or leave train.use_vllm out."
        if offload and precision == "fp16":  # torch's loss scaler would race the copies
            yield "fp16 cannot scale gradients that parallel=fsdp offloads. Use parallel=zero3 or precision=fp32."


FSDP = _Fsdp(
    "fsdp",
    "weights, gradients and optimizer state are sharded",
    plugin="fsdp",
    suggested="",
    shards_weights=True,
    shards_optimizer=True,
    loads_on="host",
    splits_rows=True,
    replicates=True,
)


class FsdpPlugin(Plugin):
    provides = (FSDP,)

    def adapt_model(self, model: nn.Module, run: Run) -> nn.Module:
        if run.plan.layout == FSDP:
            model.hf_device_map = {"": "cpu"}  # or the trainer would move the whole model to the device
        return model

    def attach(self, trainer: Trainer, run: Run) -> None:
        if run.plan.layout != FSDP:
            return
        import torch
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import (
            CPUOffloadPolicy,
            MixedPrecisionPolicy,
            fully_shard,
            register_fsdp_forward_method,
        )

        from recipes.compat.ddp import keep_out_of_ddp
        from recipes.compat.fsdp_lockstep import FsdpLockstep

        model, device, dtype = trainer.model, trainer.args.device, compute_dtype(run)
        sizes = {"replicate": run.plan.replicas} if run.plan.replicas > 1 else {}
        sizes["shard"] = trainer.args.world_size // run.plan.replicas
        mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        options = {"mesh": mesh, "reshard_after_forward": True}
        if run.plan.offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
        if not run.config.adapter.enabled:  # weights are kept in fp32, but need not travel in it
            options["mp_policy"] = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)

        vars(model).pop("hf_device_map", None)
        stored = model.get_input_embeddings().weight.dtype
        # A tower goes with the root, whose weights are gathered whether or not this rank has an image.
        of_text = set(text_modules(model))
        modules, digests = [*(layer for layer in repeated_layers(model).values() if layer in of_text), model], {}
        for tower in frozen_towers(model):
            _bring_to_device(tower, device, stored, dtype if run.config.adapter.enabled else torch.float32)
        for module in modules:
            _bring_to_device(module, device, stored, dtype)
            digests[module] = _packed_digests(module)
            fully_shard(module, **options)
        if run.config.adapter.enabled:  # PEFT's passes by the forward that gathers the embeddings and the head
            register_fsdp_forward_method(model, "generate")
        _check_packed_weights(digests)
        keep_out_of_ddp(trainer)
        trainer.shards = FsdpShards()
        if run.plan.replicas == run.plan.context == 1:  # it knows only the collectives of sharding
            trainer.lockstep = FsdpLockstep(modules)


class FsdpShards:
    def gather(self, parameter: nn.Parameter) -> Tensor:
        return parameter.detach().to(parameter.device_mesh.device_type).full_tensor()

    def assign(self, parameter: nn.Parameter, whole: Tensor) -> None:
        from torch.distributed.tensor import distribute_tensor

        mine = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
        parameter.detach().to_local().copy_(mine.to_local())


def _bring_to_device(module: nn.Module, device: Any, stored: Any, dtype: Any) -> None:
    """Whatever of the module is not sharded yet."""
    import torch
    from torch.distributed.tensor import DTensor

    for parameter in module.parameters():
        if isinstance(parameter, DTensor):
            continue
        is_4bit = hasattr(parameter, "bnb_quantized")
        if not (is_4bit and parameter.bnb_quantized):
            frozen = dtype if parameter.dtype == stored else parameter.dtype
            wanted = torch.float32 if parameter.requires_grad else frozen
            parameter.data = parameter.data.to(device, wanted, copy=not is_4bit, memory_format=torch.contiguous_format)
        if is_4bit:
            parameter.data = parameter.to(device).data  # the first move quantizes it, and any moves its scales
        if parameter.dtype == torch.uint8:
            # FSDP shards only floats. Some bits then spell a NaN, which CUDA's `_foreach_copy_` would rewrite in a
            # 16-bit type, since it copies those through fp32.
            parameter.data = parameter.data.view(-1).view(torch.float32).view(-1, 1)
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, buffer.to(device))


def _packed_digests(module: nn.Module) -> dict[str, int]:
    """A checksum of each 4-bit weight that is not sharded just now."""
    import torch
    from torch.distributed.tensor import DTensor

    return {
        name: weight.data.view(torch.int32).sum(dtype=torch.int64).item()
        for path, owner in module.named_modules()
        for name, weight in owner.named_parameters(path, recurse=False)
        if name.rpartition(".")[2] in (["weight"] if hasattr(owner, "quant_state") else packed_stacks(owner))
        and not isinstance(weight, DTensor)
    }


def _check_packed_weights(digests: dict[nn.Module, dict[str, int]]) -> None:
    """They travel as floats, and nothing else would notice if one arrived changed."""
    for module, before in digests.items():
        if before:
            module.unshard()
            after = _packed_digests(module)
            module.reshard()
            if changed := [name for name in before if after[name] != before[name]]:
                raise RunError(
                    f"parallel=fsdp changed the bytes of the 4-bit weight {changed[0]} as it gathered them, so the "
                    "model would be wrong. Use parallel=ddp or quantization=none, and please report this."
                )
