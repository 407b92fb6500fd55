"""Completions: a row is one sequence, with loss on some of its tokens."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from recipes.core.config import DatasetConfig
from recipes.core.rows import Decode, Row, RowKind, Section
from recipes.core.run import NO_LOSS
from recipes.data.examples import (
    Chat,
    Document,
    Example,
    MarkedText,
    Message,
    Pair,
    Remark,
    Remarks,
    Span,
    TextPair,
    TokenRow,
    Tokens,
    UselessRow,
    images_in,
    split_chat,
)
from recipes.data.formats.definitions import Format
from recipes.data.limits import MAX_CHARACTERS_PER_TOKEN
from recipes.data.tokenize.labels import (
    REPLY_TOO_LONG,
    TOO_LONG,
    DoesNotFit,
    Labeller,
    Tokenized,
    has_prompt,
    is_empty,
    texts_of,
)

# For each value of `dataset.train_on`, the tokens that carry loss, in words.
_LOSS_ON = {
    "replies": "the replies",
    "last_reply": "the last reply",
    "all": "all tokens",
    "completion": "the completion, or on all of a row that has none",
}
_COMPLETION_FIELDS = {"completion", "input_ids"}
_PAIR_FIELDS = {"chosen", "chosen_ids", "scored"}
_FORMATS_WITH_OWN_LABELS = ("text", "tokenized", "segments")  # `dataset.train_on` has no say in these
_has_loss = NO_LOSS.__ne__  # takes a label. It runs for every token, and is faster than a Python function

_FROM_PAIRS = Remark("the rows are pairs, so SFT learns the chosen replies")
_FLAGS_IGNORED = Remark("dataset.train_on=all puts loss on messages whose flag turns it off", is_warning=True)
_EMPTY_REPLY_INSIDE = Remark("an empty reply inside a chat carries no loss")
_PROMPT_OPENS_REPLY = Remark(
    "the prompt ends on the assistant's words, so the reply is learnt as a second turn. If it goes on from them, join "
    "the two in the reply",
    is_warning=True,
)
_SEQUENCE_PER_REPLY = Remark("the chat template rewrites earlier turns, so a chat gives a sequence for each reply")


class _Sequence(NamedTuple):
    """A labelled sequence before it is cut to `max_length`, and the spans of tokens that are its replies."""

    row: TokenRow
    replies: Sequence[Span]


class Completions(RowKind):
    """Rows with the columns `input_ids` and `labels`, as SFT trains on them."""

    name = "completions"
    columns = ("input_ids",)
    sample = "examples.jsonl"
    can_pack = True
    formats: tuple[str, ...] = ("messages", "prompt_completion", "pairs", "text")
    fields: tuple[str, ...] = ("prompt", "completion")
    usually_averages_over = "tokens"

    def check(self, config: DatasetConfig) -> Iterator[str]:
        """Yield a message for each dataset setting that has no meaning for completions."""
        if config.max_prompt_length:
            yield "dataset.max_prompt_length is for pairs. Leave it out."

    def prefers(self, row_format: Format, fields: Collection[str]) -> bool:
        """Prefer a format of pairs for a row that has a chosen reply and no completion, and else any other format.

        ShareGPT pairs keep only the prompt in `conversations`, so that column must not be taken for the whole chat.
        """
        row_is_pair = _COMPLETION_FIELDS.isdisjoint(fields) and not _PAIR_FIELDS.isdisjoint(fields)
        return row_format.is_pair == row_is_pair

    def normalise(self, example: Example, remarks: Remarks) -> Example:
        """Reduce a pair to its prompt and its chosen reply. Return any other example unchanged."""
        match example:
            case Pair(prompt=messages, chosen=chosen, tools=tools, options=options):
                example = Chat(messages + chosen, tools, options, completion=len(chosen))
            case TextPair(prompt=prompt_text, chosen=chosen_text):
                example = with_loss_on_reply(prompt_text, chosen_text)
            case Tokens({"prompt_ids": prompt_ids, "chosen_ids": chosen_ids}):
                example = Tokens(prompt_and_reply(prompt_ids, chosen_ids))
            case _:
                return example
        remarks.append(_FROM_PAIRS)
        return example

    def tokenize(self, example: Example, labeller: Labeller, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        """Turn an example into labelled sequences that fit `max_length`. Raise `UselessRow` if it teaches nothing."""
        if isinstance(example, Chat):
            return _tokenize_chat(labeller, example, config, remarks)
        if isinstance(example, Document):
            return _tokenize_document(labeller, example)

        if isinstance(example, MarkedText):
            row = _tokenize_marked_text(labeller, example, config)
        else:
            assert isinstance(example, Tokens)
            labels = [NO_LOSS, *example.columns["labels"][1:]]  # nothing predicts the first token
            row = example.columns | {"labels": labels}
        return _cut_to_max_length(labeller, [_Sequence(row, _reply_spans(row))], config, controls=set())

    def prompt(self, row: Row) -> list[int]:
        """Return the tokens before the first token with loss. Plain text has no prompt, so all of it is returned."""
        start = first_learnt(row)
        if start > 1:
            return row["input_ids"][:start]
        return row["input_ids"][:]

    def sequences(self, row: Row) -> list[Row]:
        """Return the row itself, which is a single sequence."""
        return [row]

    def metric_weights(self, row: Row) -> dict[str, int]:
        """Return, for each metric that is a mean over tokens, the number of the row's tokens that it covers."""
        tokens = len(learnt_ids(row))
        return {"entropy": tokens, "mean_token_accuracy": tokens}

    def loss_on(self, config: DatasetConfig, row_format: str) -> str | None:
        """Say in words which tokens carry loss, or return None for a format whose rows decide that themselves."""
        if row_format in _FORMATS_WITH_OWN_LABELS:
            return None
        return _LOSS_ON[config.train_on]

    def sections(self, row: Row, decode: Decode) -> list[Section]:
        """Return the row's text for a preview, in pieces that are marked as "trained" or as "context".

        Each piece is cut from the whole text, since SentencePiece drops the space that opens what it decodes.
        """
        ids = row["input_ids"]
        text = decode(ids)
        pieces = []
        tokens_so_far = 0
        start = 0
        for has_loss, stretch in itertools.groupby(row["labels"], _has_loss):
            tokens_so_far += len(list(stretch))
            end = len(decode(ids[:tokens_so_far]))
            role = "trained" if has_loss else "context"
            pieces.append((role, text[start:end]))
            start = end
        return [Section(f"{len(ids):,} tokens, {len(learnt_ids(row)):,} trained", pieces)]

    def texts(self, row: Row, decode: Decode) -> dict[str, str]:
        """Return the row's whole text and the part that carries loss, for a preview's JSON."""
        return {"text": decode(row["input_ids"]), "trained": decode(learnt_ids(row))}


COMPLETIONS = Completions()


def first_learnt(row: Row) -> int:
    """Return the position of the row's first token that carries loss."""
    return next(index for index, label in enumerate(row["labels"]) if label != NO_LOSS)


def learnt_ids(row: Row) -> list[int]:
    """Return the row's tokens that carry loss. The first token never does, as nothing predicts it."""
    return [label for label in row["labels"][1:] if label != NO_LOSS]


def learnt_spans(labels: Sequence[int]) -> list[Span]:
    """Return the start and end of each stretch of tokens that carry loss."""
    spans = []
    start = 0
    for has_loss, stretch in itertools.groupby(labels, _has_loss):
        end = start + len(list(stretch))
        if has_loss:
            spans.append((start, end))
        start = end
    return spans


def prompt_and_reply(prompt: list[int], reply: list[int]) -> TokenRow:
    """Return the two lists of tokens as one sequence, with loss on the reply alone."""
    return {"input_ids": prompt + reply, "labels": [NO_LOSS] * len(prompt) + reply}


def with_loss_on_reply(prompt: str, reply: str) -> MarkedText:
    """Return the two texts as one text, with loss on the reply alone."""
    text = prompt + reply
    return MarkedText(text, spans=((len(prompt), len(text)),))


def _tokenize_chat(labeller: Labeller, chat: Chat, config: DatasetConfig, remarks: Remarks) -> Tokenized:
    """Render a chat with the template, put loss where `dataset.train_on` says, and cut the result to `max_length`."""
    messages = labeller.with_system_prompt(chat.messages, chat.tools, config, remarks)
    chat = Chat(messages, chat.tools, chat.options, chat.completion)
    train_on = config.train_on
    if train_on == "completion" and not chat.completion:
        train_on = "all"
    replies = _replies_to_learn(chat, train_on)
    _remark_on_chat(chat, train_on, remarks)

    max_characters = MAX_CHARACTERS_PER_TOKEN * labeller.max_length
    texts = labeller.renderer(config).chat(chat, replies, remarks, characters=max_characters)
    if len(texts) > 1:
        remarks.append(_SEQUENCE_PER_REPLY)

    images = images_in(chat)
    if len(texts) > 1 and not images:
        encoded = labeller.encoder.each_with_spans(texts)
    else:
        encoded = (labeller.encode_chat(text, images) for text in texts)
    sequences = []
    for ids, reply_spans in encoded:
        loss_spans = reply_spans
        if train_on == "all":
            loss_spans = labeller.spans_outside_images(ids, images)
        sequences.append(_Sequence(_with_labels(ids, loss_spans), reply_spans))

    controls = labeller.encoder.controls_in(texts_of(chat.messages))
    return _cut_to_max_length(labeller, sequences, config, controls)


def _remark_on_chat(chat: Chat, train_on: str, remarks: Remarks) -> None:
    """Append a remark for each way in which the chat is learnt otherwise than its author may expect."""
    if chat.completion and split_chat(chat).opening:
        remarks.append(_PROMPT_OPENS_REPLY)
    if any(message["role"] == "assistant" and is_empty(message) for message in chat.messages):
        remarks.append(_EMPTY_REPLY_INSIDE)
    if train_on == "all" and any("weight" in message for message in chat.messages):
        remarks.append(_FLAGS_IGNORED)


def _replies_to_learn(chat: Chat, train_on: str) -> list[int]:
    """Return the positions of the messages that are learnt as replies. Raise `UselessRow` if there is none."""
    messages = chat.messages
    replies = _replies_to_a_prompt(messages)
    if chat.completion:
        completion_start = len(messages) - chat.completion
        replies = [index for index in replies if index >= completion_start]
    if train_on == "last_reply":
        replies = replies[-1:]

    replies = [index for index in replies if not is_empty(messages[index])]
    if not replies:
        raise UselessRow("empty reply")
    if train_on == "all":  # the whole chat is one sequence, up to its last reply
        return replies[-1:]

    replies = [index for index in replies if messages[index].get("weight") != 0]
    if not replies:
        raise UselessRow("every reply has its loss turned off")
    return replies


def _replies_to_a_prompt(messages: list[Message]) -> list[int]:
    """Return the positions of the assistant's messages, from the first that follows a prompt.

    A greeting that opens a chat answers nothing, so it is only context. Raise `UselessRow` if no message is left.
    """
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        raise UselessRow("no reply")
    for skipped, index in enumerate(replies):
        if has_prompt(messages[:index]):
            return replies[skipped:]
    raise UselessRow("empty prompt")


def _tokenize_document(labeller: Labeller, document: Document) -> Tokenized:
    """Cut a document into blocks of up to `max_length` tokens, such that each token is predicted exactly once.

    Each block opens with BOS. For a tokenizer without BOS, it opens with the last token of the block before.
    """
    bos_text, eos_text = labeller.bos_and_eos_text
    inner_text = document.text.removeprefix(bos_text).removesuffix(eos_text)
    if not inner_text.strip():
        raise UselessRow("empty text")
    ids = labeller.with_bos(labeller.encoder.ids(document.text))
    if ids[-1] != labeller.eos:
        ids.append(labeller.eos)

    stride = labeller.max_length - 1
    sequences = []
    for start in range(1, len(ids), stride):
        opening = labeller.bos or [ids[start - 1]]
        block = opening + ids[start : start + stride]
        sequences.append(_with_labels(block, [(0, len(block))]))
    return Tokenized(sequences, min(len(ids), labeller.max_length), labeller.encoder.controls_in([inner_text]))


def _tokenize_marked_text(labeller: Labeller, marked: MarkedText, config: DatasetConfig) -> TokenRow:
    """Tokenize text that needs no chat template, with loss on its marked spans, or on all of it if TRL would do so."""
    if not marked.spans:
        raise UselessRow("no token has loss")
    ids, spans = labeller.encode_plain_text(marked)
    if config.format == "trl" and config.train_on == "all":
        spans = [(0, len(ids))]
    return _with_labels(ids, spans)


def _cut_to_max_length(
    labeller: Labeller, sequences: list[_Sequence], config: DatasetConfig, controls: set[str]
) -> Tokenized:
    """Cut each sequence to `max_length`, and drop those that have no loss left. Raise `DoesNotFit` if all are dropped.

    Whatever follows the last token with loss is cut too, so that no row ends inside an image.
    """
    max_length = labeller.max_length
    uncut_length = max(_end_of_loss(row["labels"]) for row, _ in sequences)
    if not uncut_length:
        raise UselessRow("no token has loss")

    kept = []
    for row, replies in sequences:
        limit = max_length
        if replies and config.long_replies == "drop":  # a reply without its end would teach the model not to stop
            limit = _end_of_last_whole_reply(replies, max_length)
        end = _end_of_loss(row["labels"][:limit])
        if end:
            kept.append({column: ids[:end] for column, ids in row.items()})
    if kept:
        return Tokenized(kept, uncut_length, controls)

    a_reply_starts_in_time = any(_end_of_loss(row["labels"][:max_length]) for row, _ in sequences)
    if a_reply_starts_in_time:
        raise DoesNotFit(REPLY_TOO_LONG, uncut_length)
    raise DoesNotFit(TOO_LONG, uncut_length)


def _end_of_last_whole_reply(replies: Sequence[Span], max_length: int) -> int:
    """Return the end of the last reply that ends within `max_length`, or 0 if none does."""
    return max((end for _, end in replies if end <= max_length), default=0)


def _end_of_loss(labels: list[int]) -> int:
    """Return the position just after the last token that carries loss, or 0 if none does."""
    for end in range(len(labels), 0, -1):
        if labels[end - 1] != NO_LOSS:
            return end
    return 0


def _reply_spans(row: TokenRow) -> list[Span]:
    """Return each stretch of tokens with loss. A single stretch from the row's start is plain text, and no reply."""
    spans = learnt_spans(row["labels"])
    if len(spans) == 1 and spans[0][0] <= 1:
        return []
    return spans


def _with_labels(ids: list[int], spans: Sequence[Span]) -> TokenRow:
    """Return the tokens as a sequence whose labels put loss on `spans` alone."""
    labels = [NO_LOSS] * len(ids)
    for start, end in spans:
        labels[start:end] = ids[start:end]
    labels[0] = NO_LOSS  # nothing predicts the first token
    return {"input_ids": ids, "labels": labels}
