"""The heaviest step that a run will take, which is what its memory must hold."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from recipes.core.config import Config
from recipes.core.rows import RowKind
from recipes.core.run import BaseModel, MemoryNeeds, PreparedData
from recipes.images.references import images_of
from recipes.planning.micro_batches import StepOrder, row_width

if TYPE_CHECKING:
    from datasets import Dataset

_MOST_EPOCHS_SEARCHED = 8  # later epochs would only bring steps like those of the earlier ones


@dataclass(frozen=True)
class Workload:
    """The rows of a run's heaviest step, and the other facts about the run that its memory depends on."""

    # For each row, its `RowKind.parts`: the length of its one sequence, or those of its prompt and of each reply.
    parts: tuple[tuple[int, ...], ...]
    rows: tuple[int, ...] = ()  # the rows' indexes in the training set; empty if the rows are only assumed
    steps: int | None = None  # of the whole run
    adds_tokens: bool = False  # to the vocabulary
    continues_adapter: bool = False  # the run goes on training an earlier run's adapter
    # The bytes of a frozen model that a method holds beside the trained one, given the bytes of an unquantized value.
    frozen_model_bytes: Callable[[int], float] = lambda itemsize: 0
    pixel_values_per_token: float = 0  # the most for each token of a row; 0 in a run on text
    types_tokens: bool = False  # the model is told which tokens belong to an image

    @property
    def longest(self) -> int:
        """Return the tokens of the longest sequence. For a pair, that is the prompt with its longer reply."""
        return max(prompt + max(replies, default=0) for prompt, *replies in self.parts)

    def with_sampled_replies(self, needs: MemoryNeeds) -> Workload:
        """Return the rows that a method trains on once it has sampled its replies, each as long as it may be."""
        lengthened = tuple((prompt + needs.sampled_tokens, *replies) for prompt, *replies in self.parts)
        return replace(self, parts=lengthened * needs.samples)

    def truncated(self, max_length: int) -> Workload:
        """Return the workload as it would be under a lower `max_length`.

        A pair keeps a token for its replies: one whose prompt fills the length is dropped, and others take its place.
        """
        parts = []
        for prompt, *replies in self.parts:
            room_for_prompt = max_length - 1 if replies else max_length
            kept_prompt = min(prompt, room_for_prompt)
            kept_replies = [min(reply, max_length - kept_prompt) for reply in replies]
            parts.append((kept_prompt, *kept_replies))
        return replace(self, parts=tuple(parts))


def assumed_workload(config: Config, kind: RowKind, length: int, *, continues: bool, **more: Any) -> Workload:
    """Return a step in which every row has `length` tokens. In a row with several sequences, half are the prompt's.

    `more` sets further fields of the `Workload`.
    """
    parts: tuple[int, ...] = (length,)
    if len(kind.columns) > 1:
        parts = (length // 2,) * len(kind.columns)
    return Workload((parts,) * config.train.batch_size, continues_adapter=continues, **more)


def real_workload(config: Config, kind: RowKind, model: BaseModel, data: PreparedData) -> Workload:
    """Return the run's step with the most tokens, with the run's longest row in the place of that step's longest."""
    import numpy

    parts = numpy.stack([_column_lengths(data.train, name) for name in kind.columns], axis=1)
    tokens = parts.sum(axis=1)
    if config.speed == "off" and len(kind.columns) > 1:  # a padded pair takes twice its longer sequence
        tokens = parts[:, 0] + parts[:, 1:].max(axis=1)

    steps = config.steps(len(data.train))
    rows = _heaviest_rows(config, tokens, steps)
    workload = Workload(
        parts=tuple(tuple(row_parts) for row_parts in parts[rows].tolist()),
        rows=tuple(rows),
        steps=steps,
        adds_tokens=bool(data.added_token_ids or model.adapter_token_ids),
        continues_adapter=bool(model.adapter),
    )
    if not data.vision:
        return workload
    pixel_values = _pixel_values_per_token(workload, kind, data)
    return replace(workload, pixel_values_per_token=pixel_values, types_tokens=data.vision.types_tokens)


def _heaviest_rows(config: Config, tokens: Any, steps: int) -> list[int]:
    """Return the rows of the step with the most tokens, shortest first. The last is replaced by the run's longest row.

    `tokens` is an array with the tokens of each training row, and `steps` is the length of the run.
    """
    import numpy

    batch_size = config.train.batch_size
    order = StepOrder.of_training(config, len(tokens))
    steps_per_epoch = len(order)

    heaviest_steps = []
    longest_rows = []
    for epoch in range(min(_MOST_EPOCHS_SEARCHED, math.ceil(steps / steps_per_epoch))):
        order.epoch = epoch
        steps_left = steps - epoch * steps_per_epoch
        rows = order.of_epoch().numpy()[: steps_left * batch_size]
        tokens_per_step = numpy.add.reduceat(tokens[rows], range(0, len(rows), batch_size))
        start = batch_size * tokens_per_step.argmax()
        heaviest_steps.append(rows[start : start + batch_size].tolist())
        longest_rows.append(rows[tokens[rows].argmax()].item())

    heaviest = max(heaviest_steps, key=lambda step: tokens[step].sum())
    heaviest.sort(key=lambda row: tokens[row])
    heaviest[-1] = max([*longest_rows, heaviest[-1]], key=lambda row: tokens[row])
    return heaviest


def _pixel_values_per_token(workload: Workload, kind: RowKind, data: PreparedData) -> float:
    """Return the most pixel values per token in any of the workload's rows, or a trial image's if none has an image."""
    sequences = max(1, len(kind.columns) - 1)  # each sequence of a row has the row's images
    densities = []
    for row, parts in zip(workload.rows, workload.parts, strict=True):
        pixel_values = sum(data.vision.expansion(image).values for image in images_of(data.train[row]))
        densities.append(sequences * pixel_values / row_width(parts, "flat"))

    probe = data.vision.expansion(data.vision.probe)
    return max(densities) or probe.values / probe.tokens


def _column_lengths(dataset: Dataset, column: str) -> Any:
    """Return an array with the length of each row's list in a column. It comes from Arrow's offsets, so it is quick."""
    import pyarrow.compute

    from recipes.compat.datasets import row_numbers

    lengths = pyarrow.compute.list_value_length(dataset.data.column(column)).to_numpy()
    selected_rows = row_numbers(dataset)
    if selected_rows is None:
        return lengths
    return lengths[selected_rows]
