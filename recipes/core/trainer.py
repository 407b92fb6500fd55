"""What a plugin may use of the trainer, and the snapshot of a rank that the trainer's parts work from."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from recipes.core.layout import Lockstep, Shards
from recipes.core.run import FastPathInUse, MicroBatchLimit, Run

if TYPE_CHECKING:
    import torch
    from accelerate import Accelerator
    from transformers import TrainerCallback, TrainerState, TrainingArguments

# Takes one row's logits and labels, aligned so that logits[i] predicts labels[i], for the tokens that carry loss.
RowMetric = Callable[["torch.Tensor", "torch.Tensor"], Any]


@dataclass(frozen=True)
class RankState:
    """What one rank holds at this moment.

    transformers wraps the model and makes the optimizer only once training starts, so take a new snapshot from
    `trainer.rank_state` for each use.
    """

    run: Run
    device: torch.device
    model: torch.nn.Module
    running_model: torch.nn.Module  # the one to call outside a step: DeepSpeed's engine, or else `model`
    index: int = 0  # among all ranks
    step: int = 0  # the number of optimizer steps that are done
    writes: bool = True  # whether this rank writes to the run's folder
    optimizer: torch.optim.Optimizer | None = None
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    shards: Shards | None = None
    lockstep: Lockstep | None = None

    @property
    def data_rank(self) -> int:
        """This rank's place among those that get different rows. Ranks that share each row count as one."""
        return self.index // self.run.plan.context

    @property
    def devices(self) -> list[torch.device]:
        """The devices that hold this rank's layers: several under `parallel=split`, and otherwise one."""
        import torch

        stages = self.run.plan.placement.stages
        if stages > 1:
            return [torch.device("cuda", stage) for stage in range(stages)]
        return [self.device]

    @property
    def gpus(self) -> list[torch.device]:
        """Those of `devices` that are not the CPU."""
        return [device for device in self.devices if device.type != "cpu"]


class PluginTrainer(Protocol):
    """The trainer that `Plugin.attach` gets. It is one of TRL's, so it has all of transformers' `Trainer` too."""

    # transformers' own.
    model: torch.nn.Module
    model_wrapped: torch.nn.Module
    args: TrainingArguments
    state: TrainerState
    accelerator: Accelerator
    data_collator: Callable[..., Any]

    row_metrics: dict[str, RowMetric]  # each is logged as `eval_NAME`
    loss_terms: dict[str, RowMetric]  # each is added to the loss, and logged as `loss/NAME`
    when_ready: list[Callable[[], object]]  # called once the model can run
    # Called when memory runs out. Each gives up some speed for memory, and returns whether it could.
    when_short_of_memory: list[Callable[[], bool]]
    micro_batch_limit: MicroBatchLimit  # its fields may be changed until the first step

    # Set by a layout's plugin, and by the speed plugin.
    shards: Shards | None
    lockstep: Lockstep | None
    fast_path: FastPathInUse | None

    @property
    def rank_state(self) -> RankState:
        """A snapshot of what this rank holds now."""

    @property
    def frozen_copy(self) -> torch.nn.Module | None:
        """The second model that serves as the reference, if the method keeps one."""

    @property
    def loss_needs_logits(self) -> bool:
        """Whether a training step builds the logits of the whole vocabulary, which TRL's fused head would spare."""

    def add_callback(self, callback: TrainerCallback) -> None:
        """Add one of transformers' callbacks. It runs on every rank."""
