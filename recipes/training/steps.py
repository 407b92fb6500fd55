"""A loader whose items are optimizer steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict

import torch
from datasets import Dataset
from torch.utils.data import DataLoader

from recipes.core.run import NO_LOSS, PassLimit
from recipes.core.steps.order import StepOrder
from recipes.core.steps.passes import split_step, width

TokenRow = Mapping[str, Any]


class Pass(NamedTuple):
    batch: dict[str, Any]
    # The positions of its rows in the step. None at all, if the pass only keeps this rank in time with the others.
    rows: list[int]
    # What the pass's mean loss counts for under "loss", and its other means under their names where they differ.
    weights: dict[str, int]


class Step(TypedDict):
    passes: list[Pass]  # this rank's
    weight: int  # of the loss, over all ranks
    tokens: int  # over all ranks, without padding
    source: StepSource


@dataclass(frozen=True)
class StepSource:
    """What a step was made from, so that it can be made again in smaller passes."""

    rows: list[TokenRow]
    collator: StepCollator

    def within(self, limit: PassLimit) -> Step:
        return replace(self.collator, limit=limit)(self.rows)


@dataclass(frozen=True)
class Size:
    tokens: int
    parts: tuple[int, ...]
    weights: dict[str, int]


def measure(row: TokenRow) -> Size:
    """SFT's loss is a mean over tokens, DPO's over pairs."""
    if "input_ids" in row:
        length = len(row["input_ids"])
        return Size(
            length,
            (length,),
            {"loss": sum(label != NO_LOSS for label in row["labels"][1:])},
        )
    prompt, chosen, rejected = (len(row[f"{part}_ids"]) for part in ("prompt", "chosen", "rejected"))
    by_token = {"entropy": chosen + rejected, "mean_token_accuracy": chosen}
    by_token |= {"logits/chosen": chosen, "logits/rejected": rejected}
    return Size(2 * prompt + chosen + rejected, (prompt, chosen, rejected), {"loss": 1, **by_token})


@dataclass(frozen=True)
class StepCollator:
    """Takes all the rows of a step, and makes this rank's passes of them."""

    collate: Callable[[list[TokenRow]], dict[str, Any]]
    rank: int
    world_size: int
    limit: PassLimit

    def __call__(self, rows: list[TokenRow]) -> Step:
        sizes = [measure(row) for row in rows]
        widths = [width(size.parts, self.limit.form) for size in sizes]
        shortest = widths.index(min(widths))
        passes = []
        for positions in split_step(widths, self.world_size, self.limit)[self.rank]:
            weights = Counter({"loss": 0})
            for position in positions:
                weights.update(sizes[position].weights)
            batch = self.collate([rows[position] for position in positions or [shortest]])
            passes.append(Pass(batch, positions, dict(weights)))
        weight = sum(size.weights["loss"] for size in sizes)
        source = StepSource(rows, replace(self, limit=replace(self.limit)))  # the limit as it is now
        return Step(passes=passes, weight=weight, tokens=sum(size.tokens for size in sizes), source=source)


class StepLoader(DataLoader):
    def __init__(self, dataset: Dataset, order: StepOrder, collator: StepCollator, **options: Any) -> None:
        # Without a generator of its own, starting a loader draws from the one that dropout uses.
        super().__init__(dataset, batch_sampler=order, collate_fn=collator, generator=torch.Generator(), **options)

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.epoch = epoch
