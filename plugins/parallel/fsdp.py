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
from recipes.core.trainer import PluginTrainer
from recipes.models.experts import packed_stacks
from recipes.models.towers import frozen_towers, text_modules

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn


class _Fsdp(ParallelLayout):
    def problems(self, config: Config, quantizer: Quantizer, precision: str | None, offload: bool) -> Iterator[str]:
        """Yield what no sharded layout can work with, and what only FSDP cannot, each with its fix."""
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

    def attach(self, trainer: PluginTrainer, run: Run) -> None:
        """Shard the model, and tell the trainer how to save it and how ranks keep in time when one fails."""
        if run.plan.layout != FSDP:
            return
        from recipes.compat.ddp import keep_out_of_ddp
        from recipes.compat.fsdp_lockstep import FsdpLockstep

        modules = _shard(trainer.model, run, trainer.args.device)
        keep_out_of_ddp(trainer)
        trainer.shards = FsdpShards()
        if run.plan.replicas == 1 and run.plan.context == 1:  # the lockstep knows only the collectives of sharding
            trainer.lockstep = FsdpLockstep(modules)


class FsdpShards:
    """The `Shards` of a model whose parameters are torch's DTensors."""

    def gather(self, parameter: nn.Parameter) -> Tensor:
        return parameter.detach().to(parameter.device_mesh.device_type).full_tensor()

    def assign(self, parameter: nn.Parameter, whole: Tensor) -> None:
        from torch.distributed.tensor import distribute_tensor

        mine = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
        parameter.detach().to_local().copy_(mine.to_local())


def _shard(model: nn.Module, run: Run, device: torch.device) -> list[nn.Module]:
    """Move each layer to the device and shard it, then the rest of the model, and return those modules in order."""
    import torch
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    options = _sharding_options(run, device)
    dtype = compute_dtype(run)
    stored_dtype = model.get_input_embeddings().weight.dtype
    vars(model).pop("hf_device_map", None)

    tower_dtype = dtype if run.config.adapter.enabled else torch.float32
    for tower in frozen_towers(model):
        _bring_to_device(tower, device, stored_dtype, tower_dtype)

    # A tower goes with the root, whose weights are gathered whether or not this rank has an image.
    of_text = set(text_modules(model))
    layers = [layer for layer in repeated_layers(model).values() if layer in of_text]
    modules = [*layers, model]
    checksums = {}
    for module in modules:
        _bring_to_device(module, device, stored_dtype, dtype)
        checksums[module] = _packed_checksums(module)
        fully_shard(module, **options)
    if run.config.adapter.enabled:  # PEFT's `generate` passes by the forward that gathers the embeddings and the head
        register_fsdp_forward_method(model, "generate")

    for module in modules:
        _check_packed_weights(module, checksums[module])
    return modules


def _sharding_options(run: Run, device: torch.device) -> dict[str, Any]:
    """Return the arguments of `fully_shard`: the mesh of ranks, any offloading, and the type that weights travel in."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

    ranks = run.plan.placement.world_size
    replicas = run.plan.replicas
    if replicas > 1:
        mesh = init_device_mesh(device.type, (replicas, ranks // replicas), mesh_dim_names=("replicate", "shard"))
    else:
        mesh = init_device_mesh(device.type, (ranks,), mesh_dim_names=("shard",))

    options = {"mesh": mesh, "reshard_after_forward": True}
    if run.plan.offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
    if not run.config.adapter.enabled:  # weights are kept in fp32, but need not travel in it
        options["mp_policy"] = MixedPrecisionPolicy(compute_dtype(run), torch.float32, cast_forward_inputs=False)
    return options


def _bring_to_device(module: nn.Module, device: torch.device, stored_dtype: torch.dtype, dtype: torch.dtype) -> None:
    """Move a module's buffers, and its parameters that are not sharded yet, to the device."""
    from torch.distributed.tensor import DTensor

    for parameter in module.parameters():
        if not isinstance(parameter, DTensor):
            _move_parameter(parameter, device, stored_dtype, dtype)
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, buffer.to(device))


def _move_parameter(
    parameter: nn.Parameter, device: torch.device, stored_dtype: torch.dtype, dtype: torch.dtype
) -> None:
    """Move a parameter to the device, and cast or quantize it there.

    A trained one becomes fp32. A frozen one becomes `dtype`, unless the model keeps it in a type of its own.
    """
    import torch

    is_4bit = hasattr(parameter, "bnb_quantized")
    if not (is_4bit and parameter.bnb_quantized):
        if parameter.requires_grad:
            wanted = torch.float32
        elif parameter.dtype == stored_dtype:
            wanted = dtype
        else:
            wanted = parameter.dtype
        parameter.data = parameter.data.to(device, wanted, copy=not is_4bit, memory_format=torch.contiguous_format)
    if is_4bit:
        parameter.data = parameter.to(device).data  # the first move quantizes it, and any moves its scales
    if parameter.dtype == torch.uint8:
        # FSDP shards only floats. Some bits then spell a NaN, which CUDA's `_foreach_copy_` would rewrite in a
        # 16-bit type, since it copies those through fp32.
        parameter.data = parameter.data.view(-1).view(torch.float32).view(-1, 1)


def _packed_checksums(module: nn.Module) -> dict[str, int]:
    """Return a checksum of each 4-bit weight in a module that is not sharded just now, by the weight's name."""
    import torch
    from torch.distributed.tensor import DTensor

    checksums = {}
    for path, owner in module.named_modules():
        packed_names = ["weight"] if hasattr(owner, "quant_state") else packed_stacks(owner)
        for name, weight in owner.named_parameters(path, recurse=False):
            if name.rpartition(".")[2] in packed_names and not isinstance(weight, DTensor):
                checksums[name] = weight.data.view(torch.int32).sum(dtype=torch.int64).item()
    return checksums


def _check_packed_weights(module: nn.Module, before: dict[str, int]) -> None:
    """Gather a sharded module once, and raise `RunError` if a 4-bit weight's checksum is not what it was before.

    Such weights travel as floats, and nothing else would notice if one arrived changed.
    """
    if not before:
        return
    module.unshard()
    after = _packed_checksums(module)
    module.reshard()
    for name, checksum in before.items():
        if after[name] != checksum:
            raise RunError(
                f"parallel=fsdp changed the bytes of the 4-bit weight {name} as it gathered them, so the "
                "model would be wrong. Use parallel=ddp or quantization=none, and please report this."
            )
