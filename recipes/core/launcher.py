"""What `torchrun` or `accelerate launch` has told this process, and joining the other ranks."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

from recipes.core.config import Config
from recipes.core.run import Placement

T = TypeVar("T")
_DEFAULT_TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Launcher:
    """Ranks that exist already."""

    name: str
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    # What an accelerate command line or config file asks for.
    cpu: bool = False
    precision: str | None = None
    sharding: str | None = None


def find_launcher(environ: Mapping[str, str] = os.environ) -> Launcher | None:
    def is_on(name: str) -> bool:
        return environ.get(name, "").lower() in ("1", "true", "yes")

    by_accelerate = "ACCELERATE_DYNAMO_BACKEND" in environ  # `accelerate launch` sets it even for one process
    has_ranks = "RANK" in environ and "WORLD_SIZE" in environ
    if not by_accelerate and not has_ranks:
        return None
    world_size = int(environ["WORLD_SIZE"]) if has_ranks else 1
    rank = int(environ["RANK"]) if has_ranks else 0
    local_rank = int(environ.get("LOCAL_RANK", rank))
    precision = environ.get("ACCELERATE_MIXED_PRECISION", "no")
    return Launcher(
        name="accelerate launch" if by_accelerate else "torchrun",
        rank=rank,
        local_rank=local_rank,
        world_size=world_size,
        local_world_size=int(environ.get("LOCAL_WORLD_SIZE", local_rank + 1)),
        cpu=is_on("ACCELERATE_USE_CPU"),
        precision=None if precision == "no" else precision,
        sharding=next((name for name in ("FSDP", "DeepSpeed") if is_on(f"ACCELERATE_USE_{name.upper()}")), None),
    )


@contextmanager
def joined(config: Config, placement: Placement, rendezvous: str = "env://") -> Iterator[None]:
    """Be part of the process group, if this process is one of several. accelerate adopts the group."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        yield
        return
    import torch
    import torch.distributed as dist

    # Imported later, this would keep the group alive in its default arguments. A group that outlives its
    # destruction still has threads when Python exits, and now and then they abort the process.
    import torch.distributed.nn

    if placement.kind == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    settings = config.trainer_settings
    dist.init_process_group(
        backend=settings.get("ddp_backend") or ("nccl" if placement.kind == "cuda" else "gloo"),
        init_method=rendezvous,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timedelta(seconds=settings.get("ddp_timeout", _DEFAULT_TIMEOUT_SECONDS)),
    )
    yield
    # Not on failure: tearing down can wait for ranks that are themselves waiting in a collective.
    gc.collect()  # the trainer's DDP wrapper holds the group too
    dist.barrier()
    dist.destroy_process_group()


def from_all_ranks(value: T) -> list[T]:
    """Every rank's value, in the order of the ranks. All ranks must call this together."""
    import torch.distributed as dist

    if not dist.is_initialized() or dist.get_world_size() == 1:
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
