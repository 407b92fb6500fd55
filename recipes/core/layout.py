"""A layout describes itself: how it spreads a model over devices, and what it cannot be combined with."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from recipes.core.config import Config
from recipes.core.quantizer import Quantizer

if TYPE_CHECKING:
    from torch import Tensor, nn

# These update each number by itself, so it makes no difference how the weights are cut up.
_SHARDABLE_OPTIMIZERS = ("adamw_torch_fused", "adamw_torch", "sgd", "rmsprop", "adagrad")


@dataclass(frozen=True)
class ParallelLayout:
    """What `parallel.name` chooses. A plugin lists it in `provides`, and sets it up in its hooks."""

    name: str
    meaning: str
    plugin: str | None = None  # its key under `plugins`, if that must not be removed

    needs_group: bool = True  # a rank for each device, in a process group. If not, it is one process
    spans_devices: bool = False  # that one process has the layers on several devices
    on_one_device: str | None = None  # the layout that it comes down to there
    if_too_large: str | None = None  # the layout that `parallel=auto` tries next
    suggested: str | None = None  # its drawback, or "" for none, if it is offered to a run that does not fit

    shards_weights: bool = False
    shards_optimizer: bool = False  # and the gradients
    has_buckets: bool = False  # a second copy of the gradients, through which ranks exchange them
    gathers_on_call: bool = False  # a weight is whole only while its own module is being called
    uses_deepspeed: bool = False
    splits_rows: bool = False  # it takes `parallel.context`
    replicates: bool = False  # it takes `parallel.replicas`
    # Where `from_pretrained` puts the model. From the host, the plugin casts, quantizes and moves it by itself.
    loads_on: Literal["device", "host", "own"] = "device"

    @property
    def spreads_model(self) -> bool:
        """Whether the model may be too large for a device, and so for a second copy."""
        return self.shards_optimizer or self.spans_devices

    def problems(self, config: Config, quantizer: Quantizer, precision: str | None, offload: bool) -> Iterator[str]:
        """Yield the settings that the layout cannot work with, each with its fix."""
        asked = f"parallel={self.name}"
        optim = config.trainer_settings.get("optim")
        if offload and not self.shards_optimizer:
            yield f"parallel.offload=true needs a sharded layout, and this run's is {self.name}. Add parallel=fsdp."
        if self.shards_weights and not quantizer.can_shard:
            fix = "Use quantization=nf4 with fsdp, or parallel=ddp."
            yield f"{quantizer.name} weights cannot be sharded by {asked}. {fix}"
        if self.shards_optimizer and optim not in _SHARDABLE_OPTIMIZERS:
            yield f"train.optim={optim} does not work on the shards of {asked}. Use {', '.join(_SHARDABLE_OPTIMIZERS)}."
        if self.spreads_model and config.trainer_settings.get("sync_ref_model"):
            yield f"train.sync_ref_model needs a second model, which {asked} does not keep. Use parallel=ddp."


class Shards(Protocol):
    """A layout's plugin sets `trainer.shards` to one of these. All ranks call its methods together."""

    def gather(self, parameter: nn.Parameter) -> Tensor:
        """Return the whole of a parameter, in the precision in which it is trained."""

    def assign(self, parameter: nn.Parameter, whole: Tensor) -> None:
        """Set this rank's part of a parameter."""


class Lockstep(Protocol):
    """For a layout whose ranks talk mid-step. Without one as `trainer.lockstep`, lack of memory ends its run."""

    def micro_batches(self, count: int, *, trains: bool) -> AbstractContextManager[None]:
        """Return a context manager to put around the `count` micro-batches of a step."""

    def knows_micro_batch(self, *, trains: bool) -> bool:
        """Return whether a whole micro-batch of this kind has run, so that a rank could catch up in another."""

    def catch_up(self) -> None:
        """On a rank whose micro-batches failed: let the others finish theirs."""

    def start_over(self) -> bool:
        """On every rank: put the weights back in their shards. Returns whether a further micro-batch can run."""
