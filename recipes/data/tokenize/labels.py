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
    MarkedText,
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
from recipes.data.tokenize.encoder import Encoder, shift_spans
from recipes.data.tokenize.rendering import Renderer
from recipes.data.tokenize.tokenizer import Vocabulary
from recipes.images.references import Image

# The reasons for which a row that is too long is dropped.
TOO_LONG = "the prompt fills max_length"
REPLY_TOO_LONG = "the reply does not end within max_length"

# The note for each feature that the chat template lacks, and that our bridge writes into the messages instead.
BRIDGED = {
    feature: Remark(f"the chat template has no place for {what}. The saved template does the same")
    for feature, what in {
        "system": "a system prompt, so it opens the user's message",
        "tools": "tools, so they, their calls and their results are written into the messages",
        "reasoning": "reasoning, so it opens the reply, between <think> and </think>",
    }.items()
}
_SYSTEM_PROMPT_UNUSED = Remark("dataset.system_prompt is not used on rows that are not chats", is_warning=True)


@dataclass(frozen=True)
class Tokenized:
    """What one row became. A long document, or a chat whose template rewrites turns, gives several sequences."""

    sequences: list[TokenRow]
    length: int  # the smallest max_length that keeps the row whole
    controls: set[str] = field(default_factory=set)  # the control tokens that the row's own text spells


class DoesNotFit(UselessRow):
    """A row that is dropped for its length. `length` is the max_length that would keep it whole."""

    def __init__(self, reason: str, length: int) -> None:
        super().__init__(reason)
        self.length = length


class Labeller:
    """Tokenizes examples for one model. Each kind of row uses its methods to build its own sequences and labels."""

    def __init__(self, vocabulary: Vocabulary, model: BaseModel, max_length: int) -> None:
        tokenizer = vocabulary.tokenizer
        self.max_length = max_length
        self.template = vocabulary.template
        self.vision = vocabulary.vision
        self.encoder = Encoder(tokenizer)
        self._renderer = Renderer(vocabulary, model.stop_token_ids, as_trl=False)
        self._trl_renderer = Renderer(vocabulary, model.stop_token_ids, as_trl=True)

        highest_added_id = max(vocabulary.added.values(), default=-1)
        self._vocabulary_size = max(model.vocabulary_size or len(tokenizer), highest_added_id + 1)

        self.stop_token_id: int = tokenizer.convert_tokens_to_ids(self._renderer.stop_token)
        self.eos = tokenizer.eos_token_id
        self.bos: list[int] = []  # holds the id of BOS only if the tokenizer adds that token itself
        if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]:
            self.bos = [tokenizer.bos_token_id]
        self.bos_and_eos_text = (tokenizer.bos_token or "", tokenizer.eos_token)  # BOS and EOS as text

    def tokenize(self, rows: RowKind, example: Example, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        """Tokenize an example as its kind of row says. Raise `BrokenRow` for a token id that the model lacks."""
        if config.system_prompt and not isinstance(example, Chat | Pair) and not rows.hands_columns_on:
            remarks.append(_SYSTEM_PROMPT_UNUSED)
        if isinstance(example, Tokens):
            self._check_within_vocabulary(example.columns)
            if any(min(ids, default=0) < 0 for name, ids in example.columns.items() if name != "labels"):
                raise BrokenRow("it has a negative token id.")

        tokenized: Tokenized = rows.tokenize(example, self, config, remarks)
        for sequence in tokenized.sequences:
            self._check_within_vocabulary(sequence)
        return tokenized

    def renderer(self, config: DatasetConfig) -> Renderer:
        """Return the renderer for a dataset: the one that follows TRL under `dataset.format=trl`, or else ours."""
        if config.format == "trl":
            return self._trl_renderer
        return self._renderer

    def with_system_prompt(
        self, messages: list[Message], tools: Tools, config: DatasetConfig, remarks: Remarks
    ) -> list[Message]:
        """Return the messages opened by `dataset.system_prompt`, and note their features that the template lacks."""
        messages = with_system_prompt(messages, config.system_prompt)
        remarks += [BRIDGED[feature] for feature in sorted(self.template.missing_features(messages, tools))]
        return messages

    def encode_chat(self, marked: MarkedText, images: Sequence[Image]) -> tuple[list[int], list[Span]]:
        """Return a rendered chat's token ids and its spans of tokens, with each image expanded into all its tokens."""
        if not (images and self.vision):
            return self.encoder.with_spans(marked.text, marked.spans)

        expand = functools.partial(self.vision.expand_image_tokens, images=images)
        spans = [(len(expand(marked.text[:start])), len(expand(marked.text[:end]))) for start, end in marked.spans]
        return self.encoder.with_spans(expand(marked.text), spans)

    def spans_outside_images(self, ids: list[int], images: Sequence[Image]) -> list[Span]:
        """Return the spans of a sequence that lie outside its images and the control tokens around each image."""
        if not (images and self.vision):
            return [(0, len(ids))]

        feature_positions = (position for position, id_ in enumerate(ids) if id_ == self.vision.feature_id)
        spans = []
        text_start = 0
        for image in self.vision.images_in_tokens(ids, images):
            own_positions = list(itertools.islice(feature_positions, self.vision.expansion(image).features))
            # The image tokenized alone shows how many control tokens come before its first feature, and its length.
            image_ids = self.encoder.ids(self.vision.expand_image_tokens(self.vision.placeholder, [image]).strip())
            image_start = own_positions[0] - image_ids.index(self.vision.feature_id)
            spans.append((text_start, max(text_start, image_start)))
            text_start = image_start + len(image_ids)
        spans.append((text_start, len(ids)))
        return spans

    def encode_plain_text(self, marked: MarkedText) -> tuple[list[int], list[Span]]:
        """Return the token ids and token spans of a text that gets no chat template, with BOS and EOS added.

        BOS is added if the tokenizer would add it. EOS is added, and learnt, if the text is learnt to its end and does
        not end on a control token.
        """
        ids, spans = self.encoder.with_spans(marked.text, marked.spans)
        is_learnt_to_the_end = marked.spans[-1][1] == len(marked.text)
        if is_learnt_to_the_end and self.encoder.control_ids.isdisjoint(ids[-1:]):
            spans = [*spans, (len(ids), len(ids) + 1)]
            ids = [*ids, self.eos]

        with_bos = self.with_bos(ids)
        return with_bos, shift_spans(spans, len(with_bos) - len(ids))

    def with_bos(self, ids: list[int]) -> list[int]:
        """Return the ids with BOS before them, if the tokenizer adds one and they lack it."""
        if ids[:1] == self.bos:
            return ids
        return self.bos + ids

    def _check_within_vocabulary(self, row: TokenRow) -> None:
        """Raise `BrokenRow` if a column other than `labels` has a token id beyond the model's vocabulary."""
        highest = max((max(ids) for name, ids in row.items() if name != "labels" and ids), default=0)
        if highest >= self._vocabulary_size:
            raise BrokenRow(
                f"it has the token id {highest}, but the model has {self._vocabulary_size:,} tokens. "
                "Tokenize with this model's tokenizer, or name the token in model.add_tokens."
            )


def texts_of(messages: list[Message]) -> Iterable[str]:
    """Yield the content, the reasoning and the tool calls of each message, as text."""
    for message in messages:
        for key in ("content", "reasoning_content", "tool_calls"):
            if key in message:
                yield str(message[key])


def is_empty(message: Message) -> bool:
    """Return whether a message has neither text nor tool calls."""
    return not message["content"].strip() and "tool_calls" not in message


def has_prompt(messages: list[Message]) -> bool:
    """Return whether a message of the user or a tool says something. Only if there is none does the system's count."""
    prompts = [message for message in messages if message["role"] in ("user", "tool")]
    if not prompts:
        prompts = [message for message in messages if message["role"] == "system"]
    return not all(map(is_empty, prompts))
