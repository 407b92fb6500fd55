"""Completions: a row is one sequence, with loss on some of its tokens."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from recipes.core.config import DatasetConfig
from recipes.core.rows import Decode, Row, RowKind, Section
from recipes.core.run import NO_LOSS
from recipes.data import examples
from recipes.data.examples import (
    Chat,
    Document,
    Example,
    Marked,
    Remark,
    Remarks,
    Span,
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

_LOSS_ON = {"replies": "the replies", "last_reply": "the last reply", "all": "all tokens"}
_LOSS_ON["completion"] = "the completion, or on all of a row that has none"
_CHOSEN = {"chosen", "chosen_ids", "scored"}
_OWN_LABELS = ("text", "tokenized", "segments")
_FLAGS_IGNORED = Remark("dataset.train_on=all puts loss on messages whose flag turns it off", is_warning=True)
_PART_EMPTY = Remark("an empty reply inside a chat carries no loss")
_PROMPT_OPENS_REPLY = Remark(
    "the prompt ends on the assistant's words, so the reply is learnt as a second turn. If it goes on from them, join "
    "the two in the reply",
    is_warning=True,
)
_SPLIT_UP = Remark("the chat template rewrites earlier turns, so a chat gives a sequence for each reply")


class _Sequence(NamedTuple):
    row: TokenRow
    replies: Sequence[Span]


class Completions(RowKind):
    name, columns, sample, can_pack = "completions", ("input_ids",), "examples.jsonl", True
    formats: tuple[str, ...] = ("messages", "prompt_completion", "pairs", "text")
    fields: tuple[str, ...] = ("prompt", "completion")
    usually_averages_over = "tokens"

    def check(self, config: DatasetConfig) -> Iterator[str]:
        if config.max_prompt_length:
            yield "dataset.max_prompt_length is for pairs. Leave it out."

    def prefers(self, row_format: Format, fields: Collection[str]) -> bool:
        """ShareGPT pairs keep only the prompt in `conversations`, so that must not be taken for the whole chat."""
        return row_format.is_pair == ({"completion", "input_ids"}.isdisjoint(fields) and not _CHOSEN.isdisjoint(fields))

    def normalise(self, example: Example, remarks: Remarks) -> Example:
        match example:
            case examples.Pair(prompt, chosen, _, tools, options):
                example = Chat(prompt + chosen, tools, options, completion=len(chosen))
            case examples.TextPair(opening, ending):
                example = Marked(opening + ending, ((len(opening), len(opening + ending)),))
            case Tokens({"prompt_ids": context, "chosen_ids": reply}):
                example = Tokens({"input_ids": context + reply, "labels": [NO_LOSS] * len(context) + reply})
            case _:
                return example
        remarks.append(Remark("the rows are pairs, so SFT learns the chosen replies"))
        return example

    def tokenize(self, example: Example, labeller: Labeller, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        match example:
            case Chat():
                return _chat(labeller, example, config, remarks)
            case Document():
                return _document(labeller, example)
            case Marked(spans=()):
                raise UselessRow("no token has loss")
            case Marked() if config.format == "trl" and config.train_on == "all":
                ids = labeller.framed(example)[0]
                row = _labelled(ids, [(0, len(ids))])
            case Marked():
                row = _labelled(*labeller.framed(example))
            case _:
                assert isinstance(example, Tokens)
                row = example.columns | {"labels": [NO_LOSS, *example.columns["labels"][1:]]}
        return _cut(labeller, [_Sequence(row, _replies_in(row))], config, set())

    def prompt(self, row: Row) -> list[int]:
        start = first_learnt(row)
        return row["input_ids"][: start if start > 1 else None]

    def sequences(self, row: Row) -> list[Row]:
        return [row]

    def metric_weights(self, row: Row) -> dict[str, int]:
        return dict.fromkeys(("entropy", "mean_token_accuracy"), len(learnt_ids(row)))

    def loss_on(self, config: DatasetConfig, row_format: str) -> str | None:
        return None if row_format in _OWN_LABELS else _LOSS_ON[config.train_on]

    def sections(self, row: Row, decode: Decode) -> list[Section]:
        """Each piece is cut from the whole text, since SentencePiece drops the space that opens what it decodes."""
        ids, pieces = row["input_ids"], []
        whole, tokens, start = decode(ids), 0, 0
        for has_loss, run in itertools.groupby(row["labels"], NO_LOSS.__ne__):
            tokens += len(list(run))
            end = len(decode(ids[:tokens]))
            pieces.append(("trained" if has_loss else "context", whole[start:end]))
            start = end
        return [Section(f"{len(ids):,} tokens, {len(learnt_ids(row)):,} trained", pieces)]

    def texts(self, row: Row, decode: Decode) -> dict[str, str]:
        return {"text": decode(row["input_ids"]), "trained": decode(learnt_ids(row))}


COMPLETIONS = Completions()


def _chat(labeller: Labeller, chat: Chat, config: DatasetConfig, remarks: Remarks) -> Tokenized:
    chat = Chat(labeller.opened(chat.messages, chat.tools, config, remarks), chat.tools, chat.options, chat.completion)
    train_on = "all" if config.train_on == "completion" and not chat.completion else config.train_on
    replies = _replies_to_learn(chat, train_on)
    if chat.completion and split_chat(chat).opening:
        remarks.append(_PROMPT_OPENS_REPLY)
    remarks += [_PART_EMPTY] * any(said["role"] == "assistant" and is_empty(said) for said in chat.messages)
    if train_on == "all":
        remarks += [_FLAGS_IGNORED] * any("weight" in message for message in chat.messages)
    texts = labeller.renderer(config).chat(
        chat, replies, remarks, characters=MAX_CHARACTERS_PER_TOKEN * labeller.max_length
    )
    remarks += [_SPLIT_UP] * (len(texts) > 1)
    images = images_in(chat)
    if texts[1:] and not images:
        encoded = labeller.encoder.each_with_spans(texts)
    else:
        encoded = (labeller.encoded(text, images) for text in texts)
    sequences = [
        _Sequence(_labelled(ids, labeller.beside_images(ids, images) if train_on == "all" else spans), spans)
        for ids, spans in encoded
    ]
    return _cut(labeller, sequences, config, labeller.encoder.controls_in(texts_of(chat.messages)))


def _document(labeller: Labeller, document: Document) -> Tokenized:
    """Blocks in which every token is predicted once. Each opens with BOS, or else with the token before it."""
    inner = document.text.removeprefix(labeller.edges[0]).removesuffix(labeller.edges[1])
    if not inner.strip():
        raise UselessRow("empty text")
    ids = labeller.after_bos(labeller.encoder.ids(document.text))
    if ids[-1] != labeller.eos:
        ids.append(labeller.eos)
    stride = labeller.max_length - 1
    blocks = [(labeller.bos or [ids[at - 1]]) + ids[at : at + stride] for at in range(1, len(ids), stride)]
    sequences = [_labelled(block, [(0, len(block))]) for block in blocks]
    return Tokenized(sequences, min(len(ids), labeller.max_length), labeller.encoder.controls_in([inner]))


def _cut(labeller: Labeller, sequences: list[_Sequence], config: DatasetConfig, controls: set[str]) -> Tokenized:
    """Keep what fits max_length. What follows the last token with loss goes too, so no row ends inside an image."""
    length = max(_taught_length(row["labels"]) for row, _ in sequences)
    if not length:
        raise UselessRow("no token has loss")
    kept = []
    for row, replies in sequences:
        limit = labeller.max_length
        if replies and config.long_replies == "drop":  # a reply without its end would teach the model not to stop
            limit = max((end for _, end in replies if end <= limit), default=0)
        end = _taught_length(row["labels"][:limit])
        if end:
            kept.append({name: ids[:end] for name, ids in row.items()})
    if kept:
        return Tokenized(kept, length, controls)
    if any(_taught_length(row["labels"][: labeller.max_length]) for row, _ in sequences):
        raise DoesNotFit(REPLY_TOO_LONG, length)
    raise DoesNotFit(TOO_LONG, length)


def _replies_in(row: TokenRow) -> list[Span]:
    """Each stretch of tokens with loss. A row that has loss from its start is plain text, and has no replies."""
    spans = learnt_spans(row["labels"])
    if len(spans) == 1 and spans[0][0] <= 1:
        return []
    return spans


def _replies_to_learn(chat: Chat, train_on: str) -> list[int]:
    messages = chat.messages
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        raise UselessRow("no reply")
    # A greeting that opens a chat answers nothing, so it is context only.
    first = next((at for at, index in enumerate(replies) if has_prompt(messages[:index])), None)
    if first is None:
        raise UselessRow("empty prompt")
    replies = [index for index in replies[first:] if index >= len(messages) - (chat.completion or len(messages))]
    replies = [
        index for index in (replies[-1:] if train_on == "last_reply" else replies) if not is_empty(messages[index])
    ]
    if not replies:
        raise UselessRow("empty reply")
    if train_on == "all":
        return replies[-1:]
    replies = [index for index in replies if messages[index].get("weight") != 0]
    if replies:
        return replies
    raise UselessRow("every reply has its loss turned off")


def _labelled(ids: list[int], spans: Sequence[Span]) -> TokenRow:
    labels = [NO_LOSS] * len(ids)
    for start, end in spans:
        labels[start:end] = ids[start:end]
    labels[0] = NO_LOSS  # nothing predicts the first token
    return {"input_ids": ids, "labels": labels}


def _taught_length(labels: list[int]) -> int:
    return next((end for end in range(len(labels), 0, -1) if labels[end - 1] != NO_LOSS), 0)


def first_learnt(row: Row) -> int:
    return next(index for index, label in enumerate(row["labels"]) if label != NO_LOSS)


def learnt_ids(row: Row) -> list[int]:
    return [label for label in row["labels"][1:] if label != NO_LOSS]


def learnt_spans(labels: Sequence[int]) -> list[Span]:
    """Where each stretch of tokens with loss starts and ends."""
    spans, start = [], 0
    for has_loss, stretch in itertools.groupby(labels, NO_LOSS.__ne__):
        end = start + len(list(stretch))
        if has_loss:
            spans.append((start, end))
        start = end
    return spans
