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
from recipes.planning.micro_batches import StepOrder, row_width, split_step

NUMBER = "number"  # the column that `NumberedRows` adds
MASKED = "masked"  # true of a row whose tokens count for nothing, though it is one of its step's rows


class MicroBatch(NamedTuple):
    """The rows that one rank computes at once."""

    batch: dict[str, Any]
    rows: list[Row]
    # Of its rows in the step. Empty for a filler, whose one row only keeps this rank in time with the others.
    positions: list[int]
    # What its mean loss counts for under "loss", and its other means under their names where they differ.
    weights: dict[str, int]


class Step(TypedDict):
    """One optimizer step, as one rank gets it."""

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
    averages_over: str | None
    rank: int
    world_size: int
    limit: MicroBatchLimit

    def __call__(self, rows: list[Row]) -> Step:
        """Deal the rows among the ranks, and return the step with this rank's micro-batches and their weights."""
        widths = self.widths(rows)
        weights = [self._weights(row) for row in rows]
        micro_batches = []
        for positions in split_step(widths, self.world_size, self.limit)[self.rank]:
            total = Counter({"loss": 0})
            for position in positions:
                total.update(weights[position])
            own_rows = [rows[position] for position in positions]
            if not own_rows:  # a filler, for which the shortest row serves
                own_rows = [rows[widths.index(min(widths))]]
            micro_batches.append(MicroBatch(self.collate(own_rows), own_rows, positions, dict(total)))

        return Step(
            micro_batches=micro_batches,
            weight=sum(of_row["loss"] for of_row in weights),
            tokens=sum(row_width(self.kind.parts(row), "flat") for row in rows),
            rows=rows,
            limit=replace(self.limit),  # a copy, since lack of memory may lower the limit later
        )

    def widths(self, rows: list[Row]) -> list[int]:
        """Return the number of tokens that each row takes in a micro-batch."""
        return [row_width(self.kind.parts(row), self.limit.form) for row in rows]

    def _weights(self, row: Row) -> dict[str, int]:
        """Return what a row counts for in the mean of the loss, and in each metric's that has a weight of its own."""
        metric_weights = self.kind.metric_weights(row)
        if row.get(MASKED):
            metric_weights = dict.fromkeys(metric_weights, 0)
        return {"loss": self._loss_weight(row), **metric_weights}

    def _loss_weight(self, row: Row) -> int:
        """Return 1 if the loss is a mean over rows, and else the number of the row's tokens that carry loss."""
        if self.averages_over == "rows":
            return 1
        if row.get(MASKED):
            return 0
        tokens = 0
        for sequence in self.kind.sequences(row):
            tokens += sum(label != NO_LOSS for label in sequence["labels"][1:])  # nothing predicts the first token
        return tokens


class StepLoader(DataLoader):
    """Yields a `Step` for each optimizer step of an epoch. With `reads_ahead`, a thread prepares the next one."""

    def __init__(
        self, dataset: Dataset, order: StepOrder, collator: StepCollator, *, reads_ahead: bool = False, **options: Any
    ) -> None:
        # Without a generator of its own, starting a loader draws from the one that dropout uses.
        super().__init__(dataset, batch_sampler=order, collate_fn=collator, generator=torch.Generator(), **options)
        self._reads_ahead = reads_ahead

    def __iter__(self) -> Iterator[Step]:
        steps = super().__iter__()
        if self._reads_ahead and not self.num_workers:
            return _one_ahead(steps)
        return steps

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch whose order of rows the next iteration has."""
        self.batch_sampler.epoch = epoch


def _one_ahead(steps: Iterator[Step]) -> Iterator[Step]:
    """Yield the steps, and make each while the one before it computes. Unlike a worker, this needs no shared memory."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, steps, None)
        while True:
            step = coming.result()
            if step is None:
                return
            coming = thread.submit(next, steps, None)
            yield step


@dataclass(frozen=True)
class NumberedRows:
    """A dataset whose rows each have their number, counted from `first`. `Dataset.add_column` would copy every row."""

    rows: Dataset
    first: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.rows[index] | {NUMBER: self.first + index}
