"""Which rows make a step. That depends only on the seed and the epoch."""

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
    """The rows of each step. An epoch's last step is short rather than filled up."""

    rows: int
    batch_size: int
    seed: int | None = None  # None keeps the rows in order
    epoch: int = 0
    skipped_steps: int = 0

    def __len__(self) -> int:
        return math.ceil(self.rows / self.batch_size) - self.skipped_steps

    @classmethod
    def of_training(cls, config: Config, rows: int) -> StepOrder:
        settings = config.trainer_settings
        seed = settings["seed"] if settings.get("data_seed") is None else settings["data_seed"]
        return cls(
            rows, config.train.batch_size, None if settings.get("train_sampling_strategy") == "sequential" else seed
        )

    def of_epoch(self) -> Tensor:
        import torch

        if self.seed is None:
            return torch.arange(self.rows)
        return torch.randperm(self.rows, generator=torch.Generator().manual_seed(self.seed + self.epoch))

    def __iter__(self) -> Iterator[list[int]]:
        for rows in self.of_epoch().split(self.batch_size)[self.skipped_steps :]:
            yield rows.tolist()
