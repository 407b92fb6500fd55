"""Chooses the rows of each optimizer step, and spreads them over ranks and micro-batches.

Which rows make a step depends only on the seed and the epoch. A run's result never depends on how they are spread.
A row's width is the number of tokens that it takes of a micro-batch. Rows are named by their index in `widths`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from recipes.core.config import Config
from recipes.core.run import MicroBatchLimit


class MicroBatchShape(NamedTuple):
    """The size of one micro-batch."""

    rows: int
    tokens: int
    attention_length: int  # the side of the attention's mask or score matrix


def row_width(parts: Sequence[int], form: str) -> int:
    """Return the tokens that a row takes even when it is alone in a micro-batch of this `MicroBatchLimit.form`.

    `parts` has the length of the row's one sequence, or the lengths of its prompt and of each reply.
    """
    if len(parts) == 1 or form == "shared":
        return sum(parts)
    prompt, *replies = parts
    if form == "padded":
        return len(replies) * (prompt + max(replies))
    return len(replies) * prompt + sum(replies)


def fullest_micro_batch(widths: Sequence[int], world_size: int, limit: MicroBatchLimit) -> list[int]:
    """Return the micro-batch with a step's longest row, filled as far as the limit and its rank's share allow."""
    rows_of_first_rank = _split_evenly(_longest_first(widths), widths, world_size)[0]
    return _pack_first_fit(rows_of_first_rank, widths, limit)[0]


def largest_divisible_micro_batch(widths: Sequence[int], world_size: int, limit: MicroBatchLimit) -> list[int]:
    """Return the widths of the rows in the largest micro-batch, on any rank, that has more than one row."""
    divisible = []
    for micro_batches in split_step(widths, world_size, limit):
        for rows in micro_batches:
            if len(rows) > 1:
                divisible.append([widths[row] for row in rows])
    return max(divisible, key=sum, default=[])


def split_step(widths: Sequence[int], world_size: int, limit: MicroBatchLimit) -> list[list[list[int]]]:
    """Split a step's rows, whose widths in tokens are given. `result[rank][micro_batch]` lists indexes into `widths`.

    All ranks get equally many micro-batches, since they may communicate during each. Some may therefore be empty.
    """
    rows_by_rank = _split_evenly(_longest_first(widths), widths, world_size)
    micro_batches_by_rank = [_pack_first_fit(rows, widths, limit) for rows in rows_by_rank]
    count = max(len(micro_batches) for micro_batches in micro_batches_by_rank)

    for rank, rows in enumerate(rows_by_rank):
        # Equal sizes leave no small micro-batch that keeps a GPU half idle. Padded ones do better with rows of one
        # length, as first fit gives them.
        even = _split_evenly(rows, widths, count)
        if limit.form != "padded" and all(_fits(micro_batch, widths, limit) for micro_batch in even):
            micro_batches_by_rank[rank] = even
        while len(micro_batches_by_rank[rank]) < count:
            micro_batches_by_rank[rank].append([])
    return micro_batches_by_rank


def _longest_first(widths: Sequence[int]) -> list[int]:
    """Return the indexes of all rows, from the widest to the narrowest."""
    return sorted(range(len(widths)), key=lambda row: -widths[row])


def _split_evenly(rows_longest_first: list[int], widths: Sequence[int], count: int) -> list[list[int]]:
    """Split rows into `count` groups of about equally many tokens, by giving each row to the lightest group so far."""
    groups: list[list[int]] = [[] for _ in range(count)]
    tokens = [0] * count
    for row in rows_longest_first:
        lightest = tokens.index(min(tokens))
        groups[lightest].append(row)
        tokens[lightest] += widths[row]
    return groups


def _pack_first_fit(rows_longest_first: list[int], widths: Sequence[int], limit: MicroBatchLimit) -> list[list[int]]:
    """Put each row into the first micro-batch that has room for it, or else into a new one."""
    micro_batches: list[list[int]] = []
    for row in rows_longest_first:
        for micro_batch in micro_batches:
            if _fits([*micro_batch, row], widths, limit):
                micro_batch.append(row)
                break
        else:
            micro_batches.append([row])
    return micro_batches


def _fits(rows_longest_first: list[int], widths: Sequence[int], limit: MicroBatchLimit) -> bool:
    """Return whether the rows may form one micro-batch. A single row always may."""
    if len(rows_longest_first) <= 1:
        return True
    if limit.rows and len(rows_longest_first) > limit.rows:
        return False
    if not limit.tokens:
        return True

    if limit.form == "padded":
        return len(rows_longest_first) * widths[rows_longest_first[0]] <= limit.tokens
    return sum([widths[row] for row in rows_longest_first]) <= limit.tokens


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
