"""Takes a batch of rows through format and labeller, and counts what becomes of each."""

from __future__ import annotations

import pickle
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import xxhash

from recipes.core.config import DatasetConfig
from recipes.core.run import NO_LOSS
from recipes.data.examples import BrokenRow, Chat, Example, Pair, Remarks, TokenRow, UselessRow
from recipes.data.shapes.interpreter import Interpreter
from recipes.data.tally import BROKEN, Tally
from recipes.data.tokens.labels import DoesNotFit, Labeller


def _ids() -> array[int]:
    return array("i")


@dataclass
class Taken:
    """The sequences of a batch, column by column."""

    tally: Tally = field(default_factory=Tally)
    ids: dict[str, array[int]] = field(default_factory=lambda: defaultdict(_ids))  # all sequences, end to end
    sizes: dict[str, array[int]] = field(default_factory=lambda: defaultdict(_ids))
    # A digest of each sequence's prompt, by which those that share one stay on one side of the split.
    prompts: array[int] = field(default_factory=lambda: array("Q"))

    def keep(self, sequence: TokenRow, prompt: int) -> None:
        self.prompts.append(prompt)
        for name, ids in sequence.items():
            self.ids[name].fromlist(ids)
            self.sizes[name].append(len(ids))


class Intake:
    def __init__(self, labeller: Labeller, config: DatasetConfig, *, pairs: bool) -> None:
        self._labeller, self._config, self._interpreter = labeller, config, Interpreter(config, pairs=pairs)

    def take(self, pickled_batch: bytes) -> Taken:
        taken = Taken()
        tally, used = taken.tally, set[Any]()
        for origin, values in pickle.loads(pickled_batch):
            tally.read += 1
            try:
                self._take_row(origin, values, taken, used)
            except UselessRow as reason:
                tally.dropped.add(str(reason), origin)
                if isinstance(reason, DoesNotFit):
                    tally.lengths[reason.length] += 1
            except BrokenRow as error:
                tally.dropped.add(BROKEN, origin)
                tally.broken.add(str(error), origin)
        tally.used_columns = set(map(str, used)).intersection(tally.columns)
        return taken

    def _take_row(self, origin: str, values: dict[str, Any] | Exception, taken: Taken, used: set[Any]) -> None:
        if isinstance(values, Exception):
            raise values
        tally, remarks = taken.tally, Remarks()
        reading = self._interpreter.reading(values)
        tally.formats.add(reading.name, origin)
        for column in values:
            tally.columns.add(str(column), origin)
        example = self._interpreter.example(values, reading, remarks, used)
        tokenized = self._labeller.tokenize(example, self._config, remarks)

        tally.lengths[tokenized.length] += 1
        tally.truncated += tokenized.length > self._labeller.max_length
        for text, is_warning in dict.fromkeys(remarks):
            (tally.warnings if is_warning else tally.notes).add(text, origin)
        for token in sorted(tokenized.controls):
            tally.controls.add(token, origin)
        for sequence in tokenized.sequences:
            taken.keep(sequence, xxhash.xxh3_64_intdigest(_prompt(example, sequence)))


def _prompt(example: Example, sequence: TokenRow) -> bytes:
    """A chat's is its first question, since whatever follows that has it in its prompt too.

    Run folders keep digests of these, so they must stay as they are.
    """
    if isinstance(example, Chat | Pair):
        messages = example.messages if isinstance(example, Chat) else example.prompt
        return (
            next((message for message in messages if message["role"] == "user"), messages[0])["content"]
            .strip()
            .encode()
        )
    if "prompt_ids" in sequence:
        return array("i", sequence["prompt_ids"]).tobytes()
    first_learnt = next(index for index, label in enumerate(sequence["labels"]) if label != NO_LOSS)
    return array("i", sequence["input_ids"][: first_learnt if first_learnt > 1 else None]).tobytes()
