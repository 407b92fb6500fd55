"""Takes rows through plugins, format and labeller, and counts what becomes of each."""

from __future__ import annotations

import hashlib
import itertools
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.core.errors import UserError, first_line
from recipes.core.plugin import Plugin
from recipes.core.run import DataAudit
from recipes.data.examples import BrokenRow, Chat, Document, Example, Pair, UselessRow
from recipes.data.formats import FIELDS, PAIRS, Reading, detect
from recipes.data.labels import Labeller
from recipes.data.readers import Row


@dataclass(frozen=True)
class Kept:
    """One sequence or pair to train on."""

    columns: dict[str, array[int]]
    prompt: bytes  # a digest, by which rows with the same prompt stay on one side of the split


class Intake:
    def __init__(
        self, labeller: Labeller, config: DatasetConfig, plugins: Mapping[str, Plugin], *, pairs: bool
    ) -> None:
        self._labeller, self._config, self._plugins, self._pairs = labeller, config, plugins, pairs
        self._readings: dict[tuple[str, ...], Reading] = {}
        self._read = self._truncated = 0
        self._dropped: Counter[str] = Counter()

    def take(self, rows: Iterable[Row]) -> list[Kept]:
        kept = []
        for row in rows:
            self._read += 1
            try:
                example = self._example(self._transformed(row))
                tokenized = self._labeller.tokenize(example)
            except UselessRow as reason:
                self._dropped[str(reason)] += 1
                continue
            except BrokenRow as error:
                raise UserError(f"{row.origin}: {error}") from error
            self._truncated += tokenized.truncated
            for sequence in tokenized.sequences:
                prompt = sequence["input_ids"] if isinstance(example, Document) else _first_question(example)
                columns = {name: array("i", ids) for name, ids in sequence.items()}
                kept.append(Kept(columns, hashlib.sha256(repr(prompt).encode()).digest()[:12]))
        return kept

    @property
    def audit(self) -> DataAudit:
        return DataAudit(
            format=" + ".join(dict.fromkeys(reading.name for reading in self._readings.values())),
            rows_read=self._read,
            rows_kept=self._read - self._dropped.total(),
            dropped=dict(self._dropped),
            truncated=self._truncated,
        )

    @property
    def notes(self) -> list[str]:
        """How the rows were read, where that is not obvious."""
        notes = []
        if not self._pairs and any(reading.format is PAIRS for reading in self._readings.values()):
            notes.append("the rows are pairs, so SFT learns the chosen replies")
        if unused := self._unused_columns():
            notes.append(f"unused columns: {', '.join(unused)}")
        return notes

    @property
    def warnings(self) -> list[str]:
        """Signs that the rows were not read as they were meant."""
        formats = {reading.format.name for reading in self._readings.values()}
        warnings = ["some rows are plain text and others are not. Check the files."] if {"text"} < formats else []
        if formats & {"text", "prompt_completion"}:
            meaningful = {alias for name in ("prompt", "context", "completion") for alias in FIELDS[name]}
            for column in meaningful.intersection(self._unused_columns()):
                warnings.append(f"the column {column} is not used. If it should be, name it in dataset.columns.")
        return warnings

    def _unused_columns(self) -> list[str]:
        used = {column for reading in self._readings.values() for column in reading.columns.values()}
        return [str(name) for name in dict.fromkeys(itertools.chain(*self._readings)) if name not in used]

    def _transformed(self, row: Row) -> dict[str, Any]:
        values = row.values
        for name, plugin in self._plugins.items():
            hook = f"{type(plugin).__name__}.transform_row"
            try:
                changed = plugin.transform_row(values)
            except Exception as error:
                raise BrokenRow(f"{hook} failed on it with {type(error).__name__}: {first_line(error)}") from error
            if changed is None:
                raise UselessRow(f"left out by the plugin {name}")
            if not isinstance(changed, dict):
                raise BrokenRow(f"{hook} returned a {type(changed).__name__}. Return the row, or None to drop it.")
            values = changed
        return values

    def _example(self, values: dict[str, Any]) -> Example:
        # A table that was merged from several has nulls where a row's own format has no such column.
        columns = tuple(name for name, value in values.items() if value is not None or name not in FIELDS["messages"])
        if columns not in self._readings:
            self._readings[columns] = detect(columns, self._config, wants_pairs=self._pairs)
        reading = self._readings[columns]
        if self._pairs and reading.format is not PAIRS:
            raise BrokenRow(
                f"it is in the {reading.name} format, but DPO needs a chosen and a rejected reply. "
                "Use recipes.sft, or name the columns: 'dataset.columns={chosen:YOURS,rejected:YOURS}'"
            )
        example = reading.example(values)
        if isinstance(example, Pair) and not self._pairs:
            context = [message | {"weight": 0} for message in example.prompt]
            return Chat(context + example.chosen, example.tools)
        return example


def _first_question(example: Chat | Pair) -> list[str]:
    messages = example.messages if isinstance(example, Chat) else example.prompt
    return [message["content"].strip() for message in messages if message["role"] == "user"][:1]
