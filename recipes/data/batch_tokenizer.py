"""Takes a batch of rows through format and labeller, and counts what becomes of each."""

from __future__ import annotations

import pickle
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import xxhash

from recipes.core.config import DatasetConfig
from recipes.core.rows import RowKind
from recipes.data.examples import BrokenRow, Chat, Example, Pair, Remarks, TokenRow, UselessRow
from recipes.data.formats.interpreter import Interpreter
from recipes.data.row_counts import BROKEN, RowCounts
from recipes.data.tokenize.labels import DoesNotFit, Labeller


def _ids() -> array[int]:
    return array("i")


@dataclass
class TokenizedBatch:
    """The sequences of a batch, column by column."""

    counts: RowCounts = field(default_factory=RowCounts)
    ids: dict[str, array[int]] = field(default_factory=lambda: defaultdict(_ids))  # all sequences, end to end
    sizes: dict[str, array[int]] = field(default_factory=lambda: defaultdict(_ids))
    # A digest of each sequence's prompt, by which those that share one stay on one side of the split.
    prompts: array[int] = field(default_factory=lambda: array("Q"))

    def keep(self, sequence: TokenRow, prompt: int) -> None:
        self.prompts.append(prompt)
        for name, ids in sequence.items():
            self.ids[name].fromlist(ids)
            self.sizes[name].append(len(ids))


class BatchTokenizer:
    def __init__(self, labeller: Labeller, config: DatasetConfig, rows: RowKind) -> None:
        self._labeller, self._config, self._rows = labeller, config, rows
        self._interpreter = Interpreter(config, rows)

    def tokenize(self, pickled_batch: bytes) -> TokenizedBatch:
        batch = TokenizedBatch()
        counts, used = batch.counts, set[Any]()
        for origin, values in pickle.loads(pickled_batch):
            counts.read += 1
            try:
                self._add_row(origin, values, batch, used)
            except UselessRow as reason:
                counts.dropped.add(str(reason), origin)
                if isinstance(reason, DoesNotFit):
                    counts.lengths[reason.length] += 1
            except BrokenRow as error:
                counts.dropped.add(BROKEN, origin)
                counts.broken.add(str(error), origin)
        counts.used_columns = set(map(str, used)).intersection(counts.columns)
        return batch

    def _add_row(self, origin: str, values: dict[str, Any] | Exception, batch: TokenizedBatch, used: set[Any]) -> None:
        if isinstance(values, Exception):
            raise values
        counts, remarks = batch.counts, Remarks()
        reading = self._interpreter.reading(values)
        counts.formats.add(reading.name, origin)
        for column in values:
            counts.columns.add(str(column), origin)
        example = self._interpreter.example(values, reading, remarks, used)
        tokenized = self._labeller.tokenize(self._rows, example, self._config, remarks)

        counts.lengths[tokenized.length] += 1
        counts.truncated += tokenized.length > self._labeller.max_length
        for text, is_warning in dict.fromkeys(remarks):
            (counts.warnings if is_warning else counts.notes).add(text, origin)
        for token in sorted(tokenized.controls):
            counts.controls.add(token, origin)
        for sequence in tokenized.sequences:
            batch.keep(sequence, xxhash.xxh3_64_intdigest(_prompt(self._rows, example, sequence)))


def _prompt(rows: RowKind, example: Example, sequence: TokenRow) -> bytes:
    """A chat's is its first question, since whatever follows that has it in its prompt too.

    Run folders keep digests of these, so they must stay as they are.
    """
    if isinstance(example, Chat | Pair):
        messages = example.messages if isinstance(example, Chat) else example.prompt
        question = next((message for message in messages if message["role"] == "user"), messages[0])
        return question["content"].strip().encode()
    return array("i", rows.prompt(sequence)).tobytes()
