"""What each kind of row needs to turn an example into token ids: the template, the encoder and the length limit."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from recipes.core.config import DatasetConfig
from recipes.core.rows import RowKind
from recipes.core.run import BaseModel
from recipes.data.examples import (
    BrokenRow,
    Chat,
    Example,
    Marked,
    Message,
    Pair,
    Remark,
    Remarks,
    Span,
    TokenRow,
    Tokens,
    Tools,
    UselessRow,
    with_system_prompt,
)
from recipes.data.tokenize.encoder import Encoder
from recipes.data.tokenize.rendering import Renderer
from recipes.data.tokenize.tokenizer import Vocabulary
from recipes.images.references import Image

TOO_LONG = "the prompt fills max_length"
REPLY_TOO_LONG = "the reply does not end within max_length"
BRIDGED = {
    feature: Remark(f"the chat template has no place for {what}. The saved template does the same")
    for feature, what in {
        "system": "a system prompt, so it opens the user's message",
        "tools": "tools, so they, their calls and their results are written into the messages",
        "reasoning": "reasoning, so it opens the reply, between <think> and </think>",
    }.items()
}
_NO_SYSTEM = Remark("dataset.system_prompt is not used on rows that are not chats", is_warning=True)


@dataclass(frozen=True)
class Tokenized:
    """What one row became. A long document, or a chat whose template rewrites turns, gives several sequences."""

    sequences: list[TokenRow]
    length: int  # the max_length that keeps it whole
    controls: set[str] = field(default_factory=set)  # the control tokens that its own text spells


class DoesNotFit(UselessRow):
    def __init__(self, reason: str, length: int) -> None:
        super().__init__(reason)
        self.length = length


class Labeller:
    def __init__(self, vocabulary: Vocabulary, model: BaseModel, max_length: int) -> None:
        tokenizer = vocabulary.tokenizer
        self.max_length = max_length
        self.template, self.encoder, self.vision = vocabulary.template, Encoder(tokenizer), vocabulary.vision
        self._renderers = [Renderer(vocabulary, model.stop_token_ids, as_trl=as_trl) for as_trl in (False, True)]
        self.stop_token_id: int = tokenizer.convert_tokens_to_ids(self._renderers[0].stop_token)
        self._size = max([model.vocabulary_size or len(tokenizer), *(id_ + 1 for id_ in vocabulary.added.values())])
        self.eos, self.edges = tokenizer.eos_token_id, (tokenizer.bos_token or "", tokenizer.eos_token)
        self.bos = [id_ for id_ in tokenizer.encode("a")[:1] if id_ == tokenizer.bos_token_id]

    def tokenize(self, rows: RowKind, example: Example, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        if config.system_prompt and not isinstance(example, Chat | Pair) and not rows.hands_columns_on:
            remarks.append(_NO_SYSTEM)
        if isinstance(example, Tokens):
            self._check_known(example.columns)
            if any(min(ids, default=0) < 0 for name, ids in example.columns.items() if name != "labels"):
                raise BrokenRow("it has a negative token id.")
        tokenized: Tokenized = rows.tokenize(example, self, config, remarks)
        for sequence in tokenized.sequences:
            self._check_known(sequence)
        return tokenized

    def renderer(self, config: DatasetConfig) -> Renderer:
        return self._renderers[config.format == "trl"]

    def opened(self, messages: list[Message], tools: Tools, config: DatasetConfig, remarks: Remarks) -> list[Message]:
        messages = with_system_prompt(messages, config.system_prompt)
        remarks += [BRIDGED[feature] for feature in sorted(self.template.bridged(messages, tools))]
        return messages

    def encoded(self, marked: Marked, images: Sequence[Image]) -> tuple[list[int], list[Span]]:
        """A chat's tokens, with those that the processor gives each image, and the spans among them."""
        if not (images and self.vision):
            return self.encoder.with_spans(marked.text, marked.spans)
        grown = functools.partial(self.vision.expanded, images=images)
        spans = [(len(grown(marked.text[:start])), len(grown(marked.text[:end]))) for start, end in marked.spans]
        return self.encoder.with_spans(grown(marked.text), spans)

    def beside_images(self, ids: list[int], images: Sequence[Image]) -> list[Span]:
        """All of a sequence but its images and the control tokens around each."""
        if not (images and self.vision):
            return [(0, len(ids))]
        features, edges = (at for at, id_ in enumerate(ids) if id_ == self.vision.feature_id), [0]
        for image in self.vision.among(ids, images):
            own = list(itertools.islice(features, self.vision.expansion(image).features))
            around = self.encoder.ids(self.vision.expanded(self.vision.placeholder, [image]).strip())
            first = around.index(self.vision.feature_id)
            edges += [max(edges[-1], own[0] - first), own[0] - first + len(around)]
        return list(zip(edges[::2], [*edges[1::2], len(ids)], strict=True))

    def framed(self, marked: Marked) -> tuple[list[int], list[Span]]:
        """Text that no template touches gets BOS if one is due, and EOS if it is learnt to the end and has none."""
        ids, spans = self.encoder.with_spans(marked.text, marked.spans)
        if marked.spans[-1][1] == len(marked.text) and self.encoder.control_ids.isdisjoint(ids[-1:]):
            ids, spans = [*ids, self.eos], [*spans, (len(ids), len(ids) + 1)]
        opened = self.after_bos(ids)
        shift = len(opened) - len(ids)
        return opened, [(start + shift, end + shift) for start, end in spans]

    def after_bos(self, ids: list[int]) -> list[int]:
        """The tokens with BOS before them, if the tokenizer adds one and they lack it."""
        return ids if ids[:1] == self.bos else self.bos + ids

    def _check_known(self, row: TokenRow) -> None:
        if (
            highest := max((max(ids) for name, ids in row.items() if name != "labels" and ids), default=0)
        ) >= self._size:
            raise BrokenRow(
                f"it has the token id {highest}, but the model has {self._size:,} tokens. "
                "Tokenize with this model's tokenizer, or name the token in model.add_tokens."
            )


def texts_of(messages: list[Message]) -> Iterable[str]:
    return (
        str(message[key])
        for message in messages
        for key in ("content", "reasoning_content", "tool_calls")
        if key in message
    )


def is_empty(message: Message) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def has_prompt(messages: list[Message]) -> bool:
    """A system message is the prompt only where the user has no turn at all."""
    asked = [message for message in messages if message["role"] in ("user", "tool")]
    return not all(map(is_empty, asked or [message for message in messages if message["role"] == "system"]))
