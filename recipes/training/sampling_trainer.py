"""What the trainers share that learn on the model's own replies."""

from __future__ import annotations

import functools
from abc import ABCMeta, abstractmethod
from typing import Any

import torch
from datasets import Dataset

from recipes.core.rows import Row
from recipes.core.run import Run
from recipes.training.sampling import Sampler, as_trl_samples
from recipes.training.step_trainer import StepTrainer
from recipes.training.steps import NUMBER, Numbered, StepLoader


class SamplingTrainer(StepTrainer, metaclass=ABCMeta):
    def __init__(self, run: Run, model: torch.nn.Module, **arguments: Any) -> None:
        super().__init__(run, model, **arguments)
        self.data_collator: Any = functools.partial(as_trl_samples, kind=run.recipe.rows)
        self.train_dataset = Numbered(self.train_dataset)
        self.eval_dataset = self.eval_dataset and Numbered(self.eval_dataset)
        self.sampler, self._held_out = Sampler(self), list[list[Row]]()

    @abstractmethod
    def roll_out(self, rows: list[Row], *, trains: bool) -> list[list[Row]]:
        """For each row, those that take its place. All ranks call it together."""

    def complete_rows(self, rows: list[Row], *, trains: bool) -> list[Row]:
        groups = self.roll_out(rows, trains=True) if trains else [self._held_out[row[NUMBER]] for row in rows]
        return [row for group in groups for row in group]

    def get_eval_dataloader(self, eval_dataset: Dataset | None = None) -> StepLoader:
        return super().get_eval_dataloader(
            Numbered(eval_dataset) if isinstance(eval_dataset, Dataset) else eval_dataset
        )

    def evaluation_loop(self, loader: StepLoader, *arguments: Any, **options: Any) -> Any:
        """Held-out rows are scored a few at a time, but sampling is quick only for many."""
        self._held_out = self.roll_out([loader.dataset[row] for row in range(len(loader.dataset))], trains=False)
        return super().evaluation_loop(loader, *arguments, **options)
