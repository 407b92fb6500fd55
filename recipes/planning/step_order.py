"""Which rows make each step. That depends only on the seed and the epoch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from recipes.core.config import Config

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class StepOrder:
    """Iterates over the steps of one epoch, each as a list of row indexes. The last step is short, not filled up."""

    rows: int
    batch_size: int
    seed: int | None = None  # None keeps the rows in order
    epoch: int = 0
    skipped_steps: int = 0  # at the start of the epoch

    def __len__(self) -> int:
        return math.ceil(self.rows / self.batch_size) - self.skipped_steps

    @classmethod
    def of_training(cls, config: Config, rows: int) -> StepOrder:
        """Return the order in which a run with this config trains on so many rows."""
        settings = config.trainer_settings
        if settings.get("train_sampling_strategy") == "sequential":
            seed = None
        elif settings.get("data_seed") is not None:
            seed = settings["data_seed"]
        else:
            seed = settings["seed"]
        return cls(rows, config.train.batch_size, seed)

    def of_epoch(self) -> Tensor:
        """Return the indexes of all rows in the order of the current epoch, those of skipped steps included."""
        import torch

        if self.seed is None:
            return torch.arange(self.rows)
        return torch.randperm(self.rows, generator=torch.Generator().manual_seed(self.seed + self.epoch))

    def __iter__(self) -> Iterator[list[int]]:
        for rows in self.of_epoch().split(self.batch_size)[self.skipped_steps :]:
            yield rows.tolist()
