"""A loader whose items are optimizer steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict

import torch
from datasets import Dataset
from torch.utils.data import DataLoader

from recipes.core.rows import Row, RowKind
from recipes.core.run import NO_LOSS, MicroBatchLimit
from recipes.planning.micro_batches import split_step, width
from recipes.planning.step_order import StepOrder

NUMBER = "number"  # a row's, where its trainer must tell it from others
MASKED = "masked"  # true of a row whose tokens count for nothing, though it is one of its step's rows


class MicroBatch(NamedTuple):
    batch: dict[str, Any]
    rows: list[Row]
    # Of those in the step. None at all, if it has a row only to keep this rank in time with the others.
    positions: list[int]
    # What its mean loss counts for under "loss", and its other means under their names where they differ.
    weights: dict[str, int]


class Step(TypedDict):
    micro_batches: list[MicroBatch]  # this rank's
    weight: int  # of the loss, over all ranks
    tokens: int  # over all ranks, without padding
    # What it was made from, so that it can be made again in smaller micro-batches.
    rows: list[Row]
    limit: MicroBatchLimit


@dataclass(frozen=True)
class StepCollator:
    """Takes all the rows of a step, and makes this rank's micro-batches of them."""

    collate: Callable[[list[Row]], dict[str, Any]]
    kind: RowKind
    averages_over: str
    rank: int
    world_size: int
    limit: MicroBatchLimit

    def __call__(self, rows: list[Row]) -> Step:
        widths, weights = self.widths(rows), list(map(self._weights, rows))
        micro_batches = []
        for positions in split_step(widths, self.world_size, self.limit)[self.rank]:
            total = Counter({"loss": 0})
            for position in positions:
                total.update(weights[position])
            own = [rows[position] for position in positions or [widths.index(min(widths))]]
            micro_batches.append(MicroBatch(self.collate(own), own, positions, dict(total)))
        return Step(
            micro_batches=micro_batches,
            weight=sum(one["loss"] for one in weights),
            tokens=sum(width(self.kind.parts(row), "flat") for row in rows),
            rows=rows,
            limit=replace(self.limit),  # as it is now
        )

    def widths(self, rows: list[Row]) -> list[int]:
        return [width(self.kind.parts(row), self.limit.form) for row in rows]

    def _weights(self, row: Row) -> dict[str, int]:
        if row.get(MASKED):
            return {"loss": int(self.averages_over == "rows"), **dict.fromkeys(self.kind.metric_weights(row), 0)}
        labels = (label for sequence in self.kind.sequences(row) for label in sequence["labels"][1:])
        loss = 1 if self.averages_over == "rows" else sum(label != NO_LOSS for label in labels)
        return {"loss": loss, **self.kind.metric_weights(row)}


class StepLoader(DataLoader):
    def __init__(
        self, dataset: Dataset, order: StepOrder, collator: StepCollator, *, reads_ahead: bool = False, **options: Any
    ) -> None:
        # Without a generator of its own, starting a loader draws from the one that dropout uses.
        super().__init__(dataset, batch_sampler=order, collate_fn=collator, generator=torch.Generator(), **options)
        self._reads_ahead = reads_ahead

    def __iter__(self) -> Iterator[Step]:
        steps = super().__iter__()
        return _one_ahead(steps) if self._reads_ahead and not self.num_workers else steps

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.epoch = epoch


def _one_ahead(steps: Iterator[Step]) -> Iterator[Step]:
    """The next step is made while this one computes. Unlike a worker, a thread needs no shared memory."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, steps, None)
        while (step := coming.result()) is not None:
            coming = thread.submit(next, steps, None)
            yield step


@dataclass(frozen=True)
class Numbered:
    """`Dataset.add_column` would copy every row."""

    rows: Dataset
    first: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.rows[index] | {NUMBER: self.first + index}
