"""What training and scoring share: a loader whose items are steps, each in this rank's micro-batches."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from datasets import Dataset

from recipes.config.trl_settings import explaining_refusals
from recipes.core.rows import Row
from recipes.core.run import MicroBatchLimit, Run
from recipes.planning.step_order import StepOrder
from recipes.system.transfer import to_device
from recipes.training.images import WithImages, with_images
from recipes.training.logits import labelled_batch
from recipes.training.saving import SavingTrainer
from recipes.training.steps import MicroBatch, Step, StepCollator, StepLoader
from recipes.training.weighted_means import WeightedMeans


class BatchingTrainer(SavingTrainer):
    accelerator: Any

    def __init__(self, run: Run, model: torch.nn.Module, **arguments: Any) -> None:
        self._run, self.averages_over = run, run.recipe.averages_over
        self._means = {"train": WeightedMeans(), "eval": WeightedMeans()}
        self.micro_batch_limit = dataclasses.replace(run.plan.micro_batch_limit)  # a plugin may change it until step 1
        with explaining_refusals():
            super().__init__(model, run.data.train, run.data.held_out, processing_class=run.data.tokenizer, **arguments)
        if run.data.vision:
            self.data_collator: Any = WithImages(self.data_collator, run.data.vision)

    @property
    def pass_limit(self) -> MicroBatchLimit:
        """The released name."""
        return self.micro_batch_limit

    @pass_limit.setter
    def pass_limit(self, limit: MicroBatchLimit) -> None:
        self.micro_batch_limit = limit

    def get_train_dataloader(self) -> StepLoader:
        return self._loader(self.train_dataset, StepOrder.of_training(self._run.config, len(self.train_dataset)))

    def get_resumed_dataloader(self, dataloader: StepLoader, num_batches: int) -> StepLoader:
        return self._loader(
            dataloader.dataset, dataclasses.replace(dataloader.batch_sampler, skipped_steps=num_batches)
        )

    def step_collator(self, limit: MicroBatchLimit | None = None) -> StepCollator:
        recipe, plan, limit = self._run.recipe, self._run.plan, limit or self.micro_batch_limit
        return StepCollator(self.data_collator, recipe.rows, self.averages_over, self.data_rank, plan.data_ranks, limit)

    @property
    def data_rank(self) -> int:
        """Those that share each row count as one, and get the same micro-batches."""
        return self.args.process_index // self._run.plan.context

    @property
    def running_model(self) -> torch.nn.Module:
        """The one to call outside a step."""
        return self.model_wrapped if self.is_deepspeed_enabled else self.model

    def complete_rows(self, rows: list[Row], *, trains: bool) -> list[Row]:
        """For a loss that needs something of the whole step first, such as samples. All ranks call it together."""
        return rows

    def heaviest(self, rows: list[Row]) -> list[Row]:
        """What these rows could be at worst, once they are complete."""
        return rows

    def derived(self, means: dict[str, float]) -> dict[str, float]:
        """Figures that follow from a step's means, and that no micro-batch can know."""
        return {}

    def _completed(self, step: Step, *, trains: bool) -> Step:
        rows = self.complete_rows(step["rows"], trains=trains)
        return step if rows is step["rows"] else self.step_collator(step["limit"])(rows)

    def _settled(self, mode: str) -> dict[str, float]:
        means = self._means[mode].settle()
        return means | self.derived(means)

    def _prepare_step(self, micro_batches: list[MicroBatch]) -> None:
        """For a recipe that has something to compute first, on this rank alone."""

    def _labelled(self, batch: dict[str, Any], rows: list[Row]) -> dict[str, Any]:
        labelled, vision = labelled_batch(batch, rows, self._run.recipe.rows), self._run.data.vision
        return with_images(labelled, rows, vision) if vision and labelled is not batch else labelled

    def _on_device(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Ahead of the trainer, whose own copy would wait for the GPU."""
        return {name: to_device(one, self.args.device) if torch.is_tensor(one) else one for name, one in batch.items()}

    def _loader(self, dataset: Dataset, order: StepOrder, limit: MicroBatchLimit | None = None) -> StepLoader:
        return StepLoader(
            dataset,
            order,
            self.step_collator(limit),
            reads_ahead=bool(self._run.data.vision),
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            pin_memory=False,  # it would visit every token of the step's rows; `to_device` pins the tensors
        )

    @contextmanager
    def _gathering_nothing(self) -> Iterator[None]:
        """TRL gathers metrics from all ranks in every micro-batch, which fails when they hold unequally many rows."""
        accelerator = self.accelerator
        self.accelerator = _ThisRankOnly(accelerator)
        try:
            yield
        finally:
            self.accelerator = accelerator


class _ThisRankOnly:
    """The accelerator, except that gathering returns this rank's own values."""

    num_processes = 1

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        return values

    def reduce(self, values: torch.Tensor, **_: Any) -> torch.Tensor:
        return values

    gather_for_metrics = gather
