"""The heaviest step that a run will take, which is what its memory must hold."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from recipes.core.config import Config
from recipes.core.rows import RowKind
from recipes.core.run import BaseModel, MemoryNeeds, PreparedData
from recipes.images.references import images_of
from recipes.planning.micro_batches import width
from recipes.planning.step_order import StepOrder

if TYPE_CHECKING:
    from datasets import Dataset

_MOST_EPOCHS = 8  # more would only bring steps like these


@dataclass(frozen=True)
class Workload:
    parts: tuple[tuple[int, ...], ...]  # of each row, as `RowKind.parts` has them
    rows: tuple[int, ...] = ()  # their numbers, where they are real
    steps: int | None = None
    adds_tokens: bool = False
    continues: bool = False  # an earlier run's adapter
    teacher_bytes: Callable[[int], float] = lambda itemsize: 0
    pixel_values: float = 0  # for each token of a row, at most; 0 in a run on text
    types_tokens: bool = False  # the model is told which are an image's

    @property
    def longest(self) -> int:
        return max(first + max(sides, default=0) for first, *sides in self.parts)

    def sampled(self, needs: MemoryNeeds) -> Workload:
        """The rows that are trained on, if every sample is as long as it may be."""
        return replace(
            self, parts=tuple((first + needs.sampled_tokens, *sides) for first, *sides in self.parts) * needs.samples
        )

    def cut(self, length: int) -> Workload:
        """As under a lower `max_length`. A pair whose prompt fills it is dropped, and others take its place."""
        cut = (
            (first := min(row[0], length - bool(row[1:])), *(min(side, length - first) for side in row[1:]))
            for row in self.parts
        )
        return replace(self, parts=tuple(cut))


def assumed_workload(config: Config, kind: RowKind, length: int, *, continues: bool, **more: Any) -> Workload:
    """Every row at full length. One with several sequences is half prompt."""
    parts = (length // 2,) * len(kind.columns) if kind.columns[1:] else (length,)
    return Workload((parts,) * config.train.batch_size, continues=continues, **more)


def real_workload(config: Config, kind: RowKind, model: BaseModel, data: PreparedData) -> Workload:
    """The step with the most tokens. The run's longest row takes the place of that step's."""
    import numpy

    dataset = data.train
    train, order = config.train, StepOrder.of_training(config, len(dataset))
    parts = numpy.stack([_lengths(dataset, name) for name in kind.columns], 1)
    steps = config.steps(len(dataset))
    is_padded = config.speed == "off" and len(kind.columns) > 1  # a pair then takes twice its longer side
    tokens, heaviest, longest = parts[:, 0] + parts[:, 1:].max(1) if is_padded else parts.sum(1), [], []
    for order.epoch in range(min(_MOST_EPOCHS, math.ceil(steps / len(order)))):  # noqa: B020
        rows = order.of_epoch().numpy()[: (steps - order.epoch * len(order)) * train.batch_size]
        start = train.batch_size * numpy.add.reduceat(tokens[rows], range(0, len(rows), train.batch_size)).argmax()
        heaviest.append(rows[start : start + train.batch_size].tolist())
        longest.append(rows[tokens[rows].argmax()].item())
    step = sorted(max(heaviest, key=lambda rows: tokens[rows].sum()), key=tokens.__getitem__)
    step[-1] = max(itertools.chain(longest, step[-1:]), key=tokens.__getitem__)
    adds_tokens = bool(data.added_token_ids or model.adapter_token_ids)
    workload = Workload(tuple(map(tuple, parts[step].tolist())), tuple(step), steps, adds_tokens, bool(model.adapter))
    if not (vision := data.vision):
        return workload
    values = (sum(vision.expansion(image).values for image in images_of(dataset[row])) for row in step)
    sequences = max(1, len(kind.columns) - 1)  # each has the images
    densest = max(sequences * count / width(row, "flat") for count, row in zip(values, workload.parts, strict=True))
    of_any = (probe := vision.expansion(vision.probe)).values / probe.tokens
    return replace(workload, pixel_values=densest or of_any, types_tokens=vision.types_tokens)


def _lengths(dataset: Dataset, column: str) -> Any:
    """From Arrow's offsets, so no token is read."""
    import pyarrow.compute

    from recipes.compat.datasets import row_numbers

    lengths = pyarrow.compute.list_value_length(dataset.data.column(column)).to_numpy()
    return lengths if (numbers := row_numbers(dataset)) is None else lengths[numbers]
