"""Takes a batch of rows through format and labeller, and counts what becomes of each."""

from __future__ import annotations

import functools
import pickle
import re
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import xxhash

from recipes.core.config import DatasetConfig
from recipes.core.errors import UserError
from recipes.core.rows import RowKind
from recipes.data.examples import (
    BrokenRow,
    Chat,
    Example,
    HasImages,
    OpenQuestion,
    Pair,
    Remarks,
    TokenRow,
    UselessRow,
    images_in,
    with_read_images,
)
from recipes.data.formats.interpreter import Interpreter
from recipes.data.row_counts import BROKEN, RowCounts
from recipes.data.tokenize.labels import DoesNotFit, Labeller
from recipes.images.references import BadImage, Image
from recipes.images.sources import ImageReader, Stamp

_LIKE_A_CLASS = re.compile(r"[^{\[<\n][^\n]{0,79}")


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
    origins: list[str] = field(default_factory=list)
    images: list[list[Image]] = field(default_factory=list)  # each sequence's, in a run that has any
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of the image files that were looked for

    def keep(self, sequence: TokenRow, prompt: int, origin: str) -> None:
        self.origins.append(origin)
        self.prompts.append(prompt)
        for name, ids in sequence.items():
            self.ids[name].fromlist(ids)
            self.sizes[name].append(len(ids))


class BatchTokenizer:
    def __init__(self, labeller: Labeller, config: DatasetConfig, rows: RowKind) -> None:
        self._labeller, self._config, self._rows = labeller, config, rows
        self._interpreter = Interpreter(config, rows, has_images=labeller.vision is not None)

    def tokenize(self, pickled_batch: bytes) -> TokenizedBatch:
        batch = TokenizedBatch()
        counts, used = batch.counts, set[Any]()
        for origin, values, file in pickle.loads(pickled_batch):
            counts.read += 1
            try:
                self._add_row(origin, values, file, batch, used)
            except UselessRow as reason:
                counts.dropped.add(str(reason), origin)
                if isinstance(reason, DoesNotFit):
                    counts.lengths[reason.length] += 1
            except OpenQuestion as question:
                raise UserError(f"{origin}: {question}") from None
            except (BrokenRow, BadImage) as error:
                counts.dropped.add(BROKEN, origin)
                counts.broken.add(str(error), origin)
        counts.used_columns = set(map(str, used)).intersection(counts.columns)
        return batch

    def _add_row(
        self, origin: str, values: dict[str, Any] | Exception, file: str, batch: TokenizedBatch, used: set[Any]
    ) -> None:
        if isinstance(values, Exception):
            raise values
        counts, remarks = batch.counts, Remarks()
        reading = self._interpreter.reading(values)
        counts.formats.add(reading.name, origin)
        for column in values:
            counts.columns.add(str(column), origin)
        example, beside = self._interpreter.example(values, reading, remarks, used)
        vision = self._labeller.vision
        if images := images_in(example):
            if vision is None:
                raise HasImages(origin)
            reader = ImageReader(fetches=self._config.images == "fetch", stamps=batch.stamps)
            images = images_in(example := with_read_images(example, functools.partial(reader.read, data_file=file)))
            counts.image_tokens.update([vision.expansion(image).tokens for image in images])
        tokenized = self._labeller.tokenize(self._rows, example, self._config, remarks)
        if vision:
            firsts = (self._rows.sequences(sequence)[0]["input_ids"] for sequence in tokenized.sequences)
            batch.images += [vision.among(ids, images) for ids in firsts]

        counts.lengths[tokenized.length] += 1
        counts.truncated += tokenized.length > self._labeller.max_length
        for text, is_warning in dict.fromkeys(remarks):
            (counts.warnings if is_warning else counts.notes).add(text, origin)
        for token in sorted(tokenized.controls):
            counts.controls.add(token, origin)
        # Images stand for the prompt. Many rows ask the same of different ones, and answers on one give others away.
        of_images = "".join(image.digest for image in images).encode() if images else b""
        for sequence in tokenized.sequences:
            prompt = of_images or _prompt(self._rows, example, sequence)
            batch.keep({**sequence, **beside}, xxhash.xxh3_64_intdigest(prompt), origin)
        counts.answers.update(_short_answer(example))


def _short_answer(example: Example) -> list[str]:
    """The reply, if it could be the name of a class."""
    if not isinstance(example, Chat) or (reply := example.messages[-1])["role"] != "assistant":
        return []
    text, is_plain = reply["content"].strip(), reply.keys().isdisjoint(("tool_calls", "reasoning_content"))
    return [text] if is_plain and _LIKE_A_CLASS.fullmatch(text) else []


def _prompt(rows: RowKind, example: Example, sequence: TokenRow) -> bytes:
    """A chat's is its first question, since whatever follows that has it in its prompt too.

    Run folders keep digests of these, so they must stay as they are.
    """
    if isinstance(example, Chat | Pair):
        messages = example.messages if isinstance(example, Chat) else example.prompt
        question = next((message for message in messages if message["role"] == "user"), messages[0])
        return question["content"].strip().encode()
    return array("i", rows.prompt(sequence)).tobytes()
