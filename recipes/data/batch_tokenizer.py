"""Interprets and tokenizes a batch of rows, and counts what becomes of each row. This runs in the worker processes."""

from __future__ import annotations

import functools
import json
import pickle
import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from recipes.core.config import DatasetConfig
from recipes.core.errors import UserError
from recipes.core.rows import Row, RowKind
from recipes.core.run import NO_LOSS
from recipes.data.batches import BatchRow
from recipes.data.examples import (
    AmbiguousRow,
    BrokenRow,
    Chat,
    Example,
    HasImages,
    Message,
    Pair,
    Remarks,
    TokenRow,
    UselessRow,
    images_in,
    messages_of,
    with_read_images,
    with_system_prompt,
)
from recipes.data.formats.detection import Reading
from recipes.data.formats.interpreter import Interpreter
from recipes.data.formats.unused_columns import UnusedColumnCounter
from recipes.data.prompt_rules import PromptRules, PromptTemplate
from recipes.data.reply_shape import parsed_object
from recipes.data.row_counts import BROKEN, JSON_OBJECTS, OTHER_REPLIES, RowCounts
from recipes.data.tokenize.labels import DoesNotFit, Labeller, Tokenized
from recipes.data.tokenize.thinking import thought_and_text
from recipes.images.references import BadImage, Image
from recipes.images.sources import ImageReader, Stamp
from recipes.models.chat_template import watching_templates

_TOKENS_OF_A_SHORT_ANSWER = 10
_TOKENS_OF_A_FEW_FIELDS = 128
_CLASS_NAME = re.compile(r"[^{\[<\n][^\n]{0,79}")  # one line of up to 80 characters that opens no JSON and no tag


def class_digest(name: str) -> int:
    """Return the number that stands for a class in the cache."""
    return xxhash.xxh3_64_intdigest(name.encode())


def _int_array() -> array[int]:
    return array("i")


@dataclass
class TokenizedBatch:
    """The tokenized sequences of a batch, stored column by column, and the counts of the batch's rows."""

    counts: RowCounts = field(default_factory=RowCounts)
    # For each column, the ids of all sequences end to end, and the length of each sequence.
    ids: dict[str, array[int]] = field(default_factory=lambda: defaultdict(_int_array))
    lengths: dict[str, array[int]] = field(default_factory=lambda: defaultdict(_int_array))
    # A digest of each sequence's prompt. Sequences that share a prompt stay on one side of the held-out split.
    prompt_digests: array[int] = field(default_factory=lambda: array("Q"))
    # A digest of all that comes before each sequence's last reply. It shows that a held-out row is also a training row.
    context_digests: array[int] = field(default_factory=lambda: array("Q"))
    # A digest of each sequence's reply, if that could be a class. It lets the held-out rows cover the classes.
    class_digests: array[int] = field(default_factory=lambda: array("Q"))
    origins: list[str] = field(default_factory=list)  # the place of each sequence's row in its file
    images: list[list[Image]] = field(default_factory=list)  # of each sequence, in a run that has any images
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of the image files that were looked for

    def append(self, sequence: TokenRow, prompt: bytes, context: bytes, class_name: str, origin: str) -> None:
        """Add one sequence, with the digests of its prompt, its context and its class."""
        self.origins.append(origin)
        self.prompt_digests.append(xxhash.xxh3_64_intdigest(prompt))
        self.context_digests.append(xxhash.xxh3_64_intdigest(context))
        self.class_digests.append(class_digest(class_name))
        for column, ids in sequence.items():
            self.ids[column].fromlist(ids)
            self.lengths[column].append(len(ids))


class BatchTokenizer:
    """Tokenizes the batches of one source as rows of one kind.

    `rules` are given when a finished run is to be scored. Each row's question is then put as that run expects,
    whatever the row's reply is.
    """

    def __init__(self, labeller: Labeller, config: DatasetConfig, kind: RowKind, rules: PromptRules | None) -> None:
        if rules and config.system_prompt:  # a source of a mix may have its own system prompt
            rules = replace(rules, system_prompt=config.system_prompt)
        self._labeller = labeller
        self._config = config
        self._kind = kind
        self._rules = rules
        self._interpreter = Interpreter(config, kind, has_images=labeller.vision is not None)
        self._unused_counter = UnusedColumnCounter(config, kind)

    @watching_templates()
    def tokenize(self, pickled_batch: bytes) -> TokenizedBatch:
        """Tokenize a pickled `Batch`. A useless or broken row is left out, and counted with its reason."""
        batch = TokenizedBatch()
        counts = batch.counts
        used_columns: set[Any] = set()
        for row in pickle.loads(pickled_batch):
            origin = row.origin
            counts.read += 1
            try:
                self._add_row(row, batch, used_columns)
            except UselessRow as reason:
                counts.dropped.add(str(reason), origin)
                if isinstance(reason, DoesNotFit):
                    counts.lengths[reason.length] += 1
            except AmbiguousRow as question:
                raise UserError(f"{origin}: {question}") from None
            except (BrokenRow, BadImage) as error:
                counts.dropped.add(BROKEN, origin)
                counts.broken.add(str(error), origin)
        counts.used_columns = {str(column) for column in used_columns}.intersection(counts.columns)
        return batch

    def _add_row(self, row: BatchRow, batch: TokenizedBatch, used_columns: set[Any]) -> None:
        """Tokenize one row into `batch`, and add the columns that the row was made from to `used_columns`.

        Its values are an exception if reading the row has failed already. That exception is raised here.
        """
        origin, values, file, correction = row
        if isinstance(values, Exception):
            raise values
        counts = batch.counts
        remarks = Remarks()

        values = self._kind.with_own_columns(values)
        reading = self._interpreter.detect_format(values)
        counts.formats.add(reading.name, origin)
        counts.columns |= dict.fromkeys(map(str, values))
        example, extra_columns, unused = self._interpreter.build_example(values, reading, remarks, used_columns)
        if unused:
            remarks += self._unused_counter.count_row(unused, example, reading, origin, counts.left_over)

        if correction:
            example = correction.applied(example, self._kind)
        example = self._kind.normalise(example, remarks)
        if self._rules:
            example = self._rules.applied(example)
        images = images_in(example)
        if images:
            example, images = self._read_images(example, origin, file, batch)

        tokenized = self._labeller.tokenize(self._kind, example, self._config, remarks)
        self._append_sequences(example, tokenized, extra_columns, images, origin, batch)
        self._count_row(tokenized, remarks, origin, counts)
        self._count_prompt_and_reply(example, reading, tokenized.sequences[-1], counts)
        _count_json_replies(example, origin, counts)

    def _read_images(
        self, example: Example, origin: str, file: str, batch: TokenizedBatch
    ) -> tuple[Example, list[Image]]:
        """Return the example with its images read, and those images. Count the tokens that each image takes.

        Raises `HasImages` if the rows are being prepared as text, so that the caller starts again with a processor.
        """
        vision = self._labeller.vision
        if vision is None:
            raise HasImages(origin)
        reader = replace(ImageReader.of(self._config), stamps=batch.stamps)
        example = with_read_images(example, functools.partial(reader.read, data_file=file))
        images = images_in(example)
        batch.counts.image_tokens.update([vision.expansion(image).tokens for image in images])
        return example, images

    def _append_sequences(
        self,
        example: Example,
        tokenized: Tokenized,
        extra_columns: Row,
        images: list[Image],
        origin: str,
        batch: TokenizedBatch,
    ) -> None:
        """Add each sequence of a tokenized row to `batch`, with the row's extra columns and the images that it has."""
        vision = self._labeller.vision
        if vision:
            batch.images += [
                vision.images_in_tokens(self._kind.sequences(sequence)[0]["input_ids"], images)
                for sequence in tokenized.sequences
            ]

        # The images stand for the prompt, because many rows ask the same question of different images, and because
        # one answer about an image gives away other answers about that image.
        image_key = _image_key(images)
        class_name = _class_name_of(example) or ""
        for sequence in tokenized.sequences:
            prompt = _prompt_key(self._kind, example, sequence)
            context = _context_key(example) or prompt
            batch.append({**sequence, **extra_columns}, image_key or prompt, image_key + context, class_name, origin)

    def _count_row(self, tokenized: Tokenized, remarks: Remarks, origin: str, counts: RowCounts) -> None:
        """Add a kept row's length, remarks and control tokens to `counts`."""
        counts.lengths[tokenized.length] += 1
        if tokenized.length > self._labeller.max_length:
            counts.truncated += 1
        for text, is_warning in dict.fromkeys(remarks):
            counts.add_remark(text, origin, is_warning=is_warning)
        for token in sorted(tokenized.controls):
            counts.controls.add(token, origin)

    def _count_prompt_and_reply(
        self, example: Example, reading: Reading, last_sequence: TokenRow, counts: RowCounts
    ) -> None:
        """Add to `counts` how the row is prompted and what its reply is like.

        The finished run keeps these facts, so that it can later be prompted and scored in the same way.
        """
        class_name = _class_name_of(example)
        if class_name is not None:
            counts.answers[class_name] += 1
        counts.system_prompts.add(_system_prompt(example, self._config))
        counts.prompt_templates.add(_prompt_template(example, reading))
        if not isinstance(example, Chat | Pair):
            return

        labels = self._kind.sequences(last_sequence)[0]["labels"]
        learnt_tokens = len(labels) - labels.count(NO_LOSS)
        counts.longest_reply = max(counts.longest_reply, learnt_tokens)
        reply = example.messages[-1] if isinstance(example, Chat) else example.chosen[-1]
        thought, _ = thought_and_text(reply)
        if thought:
            counts.has_thoughts = True
        if isinstance(example, Chat) and _is_exact_reply(reply, learnt_tokens):
            counts.exact_replies += 1


def _system_prompt(example: Example, config: DatasetConfig) -> str:
    """Return the system prompt that the row is trained with, or "" if it has none or that prompt has images."""
    messages = messages_of(example)
    if not messages:
        return ""
    first = with_system_prompt(messages, config.system_prompt)[0]
    if first["role"] == "system" and "images" not in first:
        return first["content"]
    return ""


def _prompt_template(example: Example, reading: Reading) -> str:
    """Return the pieces of `dataset.prompt` as JSON, if it has one field and gave the row's last question. Else ""."""
    if "prompt" not in reading.columns:
        return ""
    template = PromptTemplate.of(reading.columns["prompt"].template)
    if template is None:
        return ""
    questions = [message["content"] for message in messages_of(example) if message["role"] == "user"]
    if questions and template.is_in(questions[-1]):
        return json.dumps(template.pieces)
    return ""


def _class_name_of(example: Example) -> str | None:
    """Return a chat's last reply, if every reply that the chat teaches could be the name of a class. Else None."""
    replies = _taught_replies(example)
    if replies and all(map(_could_be_class_name, replies)):
        return replies[-1]["content"].strip()
    return None


def _count_json_replies(example: Example, origin: str, counts: RowCounts) -> None:
    """Count whether all the replies that a row teaches are JSON objects, and if so add them to the replies' shape."""
    objects = [_json_object_in(reply) for reply in _taught_replies(example)]
    if not objects or None in objects:
        counts.reply_kinds.add(OTHER_REPLIES, origin)
        return
    counts.reply_kinds.add(JSON_OBJECTS, origin)
    for value in objects:
        counts.reply_shape.add_value(value)


def _json_object_in(reply: Message) -> dict[str, Any] | None:
    """Return the JSON object that a reply is after any thought, or None if it is something else."""
    if "tool_calls" in reply:
        return None
    if "</think>" not in reply["content"]:
        return parsed_object(reply["content"])  # with the white space around it
    _, answer = thought_and_text(reply)
    return parsed_object(answer)


def _taught_replies(example: Example) -> list[Message]:
    """Return the replies that a chat teaches. Return none for another example, or a chat that ends with no reply."""
    if not isinstance(example, Chat) or example.messages[-1]["role"] != "assistant":
        return []
    taught = example.messages
    if example.completion:
        taught = taught[-example.completion :]
    return [message for message in taught if message["role"] == "assistant"]


def _could_be_class_name(reply: Message) -> bool:
    """Return whether the reply is one short line of plain text, with no tool call and no reasoning."""
    if "tool_calls" in reply or "reasoning_content" in reply:
        return False
    return bool(_CLASS_NAME.fullmatch(reply["content"].strip()))


def _is_exact_reply(reply: Message, learnt_tokens: int) -> bool:
    """Return whether the reply has one right wording: a few words, a few fields of JSON, or a call of a tool."""
    if learnt_tokens <= _TOKENS_OF_A_SHORT_ANSWER:
        return True
    if learnt_tokens > _TOKENS_OF_A_FEW_FIELDS:
        return False
    return "tool_calls" in reply or reply["content"].lstrip().startswith(("{", "[", "```json"))


def _prompt_key(kind: RowKind, example: Example, sequence: TokenRow) -> bytes:
    """Return the bytes that identify a sequence's prompt: a chat's first question, or else the prompt's token ids.

    A chat goes by its first question, because every later turn has that question in its prompt too.
    Run folders keep digests of these bytes, so they must not change.
    """
    if not isinstance(example, Chat | Pair):
        return array("i", kind.prompt(sequence)).tobytes()
    return _first_question(example)


def key_of_chat(chat: Chat) -> bytes:
    """Return the bytes by whose digest a run's folder lists a chat's prompt: its images, or else its first question."""
    return _image_key(images_in(chat)) or _first_question(chat)


def _image_key(images: Sequence[Image]) -> bytes:
    return "".join(image.digest for image in images).encode()


def _first_question(example: Chat | Pair) -> bytes:
    messages = messages_of(example)
    question = next((message for message in messages if message["role"] == "user"), messages[0])
    return question["content"].strip().encode()


def _context_key(example: Example) -> bytes:
    """Return the text of the messages before the last reply, or no bytes for an example that has no messages."""
    messages = messages_of(example)
    if isinstance(example, Chat) and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return "\0".join(message["content"].strip() for message in messages).encode()
