"""Turns examples into token ids, with loss on the right ones and within the length limit."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from recipes.core.config import DatasetConfig
from recipes.core.run import NO_LOSS, BaseModel
from recipes.data.examples import (
    BrokenRow,
    Chat,
    Document,
    Example,
    Marked,
    Message,
    Pair,
    Remark,
    Remarks,
    Span,
    TextPair,
    TokenRow,
    Tokens,
    Tools,
    UselessRow,
)
from recipes.data.tokens.encoder import Encoder
from recipes.data.tokens.rendering import Renderer
from recipes.data.tokens.tokenizer import Vocabulary

TOO_LONG = "the prompt fills max_length"
SAME_WHEN_CUT = "chosen equals rejected within max_length"
BRIDGED = {
    feature: Remark(f"the chat template has no place for {what}. The saved template does the same")
    for feature, what in {
        "system": "a system prompt, so it opens the user's message",
        "tools": "tools, so they, their calls and their results are written into the messages",
        "reasoning": "reasoning, so it opens the reply, between <think> and </think>",
    }.items()
}
_FLAGS_IGNORED = Remark("dataset.train_on=all puts loss on messages whose flag turns it off", is_warning=True)
_PART_EMPTY = Remark("an empty reply inside a chat carries no loss")
_SPLIT_UP = Remark("the chat template rewrites earlier turns, so a chat gives a sequence for each reply")
_NO_SYSTEM = Remark("dataset.system_prompt is not used on rows that are not chats", is_warning=True)
_CHARACTERS_PER_TOKEN = 32  # far more than any text has on average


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
        self._template, self._encoder = vocabulary.template, Encoder(tokenizer)
        self._renderer = Renderer(vocabulary, model.stop_token_ids)
        self.stop_token_id: int = tokenizer.convert_tokens_to_ids(self._renderer.stop_token)
        self._size = max([model.vocabulary_size or len(tokenizer), *(id_ + 1 for id_ in vocabulary.added.values())])
        self._eos, self._edges = tokenizer.eos_token_id, (tokenizer.bos_token or "", tokenizer.eos_token)
        self._bos = [id_ for id_ in tokenizer.encode("a")[:1] if id_ == tokenizer.bos_token_id]

    def tokenize(self, example: Example, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        if config.system_prompt and not isinstance(example, Chat | Pair):
            remarks.append(_NO_SYSTEM)
        match example:
            case Chat():
                tokenized = self._chat(example, config, remarks)
            case Pair():
                tokenized = self._pair(example, config, remarks)
            case TextPair():
                tokenized = self._text_pair(example)
            case Document():
                tokenized = self._document(example)
            case Marked():
                tokenized = self._marked(example)
            case Tokens():
                tokenized = self._tokens(example.columns)
        for sequence in tokenized.sequences:
            self._check_known(ids for name, ids in sequence.items() if name != "labels" and ids)
        return tokenized

    def _chat(self, chat: Chat, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        chat = dataclasses.replace(chat, messages=self._opened(chat.messages, chat.tools, config, remarks))
        replies = _replies_to_learn(chat, config.train_on)
        remarks += [_PART_EMPTY] * any(said["role"] == "assistant" and _is_empty(said) for said in chat.messages)
        if config.train_on == "all":
            remarks += [_FLAGS_IGNORED] * any("weight" in message for message in chat.messages)
        texts = self._renderer.chat(chat, replies, remarks, characters=_CHARACTERS_PER_TOKEN * self.max_length)
        remarks += [_SPLIT_UP] * (len(texts) > 1)
        encoded = (self._encoder.with_spans(text.text, text.spans) for text in texts)
        labelled = [_labelled(ids, [(0, len(ids))] if config.train_on == "all" else spans) for ids, spans in encoded]
        return self._cut(labelled, self._encoder.controls_in(_texts(chat.messages)))

    def _pair(self, pair: Pair, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        if not _has_prompt(pair.prompt):
            raise UselessRow("empty prompt")
        if all(map(_is_empty, pair.chosen)) or all(map(_is_empty, pair.rejected)):
            raise UselessRow("empty reply")
        prompt, options = self._opened(pair.prompt, pair.tools, config, remarks), pair.options
        remarks += [BRIDGED[feature] for feature in self._template.bridged(pair.chosen + pair.rejected, None)]
        sides = [
            self._renderer.reply(prompt, side, pair.tools, options, remarks) for side in (pair.chosen, pair.rejected)
        ]
        if len({side.text[: side.spans[0][0]] for side in sides}) > 1:  # only one thinks, but they need one prompt
            options = {"enable_thinking": True} | options
            sides = [
                self._renderer.reply(prompt, side, pair.tools, options, []) for side in (pair.chosen, pair.rejected)
            ]
        (chosen, chosen_spans), (rejected, rejected_spans) = (self._encoder.with_spans(s.text, s.spans) for s in sides)
        controls = self._encoder.controls_in(_texts(pair.prompt + pair.chosen + pair.rejected))
        return self._cut_pair(chosen, rejected, min(chosen_spans[0][0], rejected_spans[0][0]), controls)

    def _text_pair(self, pair: TextPair) -> Tokenized:
        if not pair.chosen.strip() or not pair.rejected.strip():
            raise UselessRow("empty reply")
        (chosen, chosen_spans), (rejected, rejected_spans) = (
            self._framed(Marked(pair.prompt + side, ((len(pair.prompt), len(pair.prompt + side)),)))
            for side in (pair.chosen, pair.rejected)
        )
        controls = self._encoder.controls_in(dataclasses.astuple(pair))
        return self._cut_pair(chosen, rejected, min(chosen_spans[0][0], rejected_spans[0][0]), controls)

    def _document(self, document: Document) -> Tokenized:
        """Blocks in which every token is predicted once. Each opens with BOS, or else with the token before it."""
        inner = document.text.removeprefix(self._edges[0]).removesuffix(self._edges[1])
        if not inner.strip():
            raise UselessRow("empty text")
        ids = self._encoder.ids(document.text)
        ids = self._bos * (ids[:1] != self._bos) + ids + [self._eos] * (ids[-1:] != [self._eos])
        stride = self.max_length - 1
        blocks = [(self._bos or [ids[at - 1]]) + ids[at : at + stride] for at in range(1, len(ids), stride)]
        sequences = [_labelled(block, [(0, len(block))]) for block in blocks]
        return Tokenized(sequences, min(len(ids), self.max_length), self._encoder.controls_in([inner]))

    def _marked(self, marked: Marked) -> Tokenized:
        if not marked.spans:
            raise UselessRow("no token has loss")
        return self._cut([_labelled(*self._framed(marked))], set())

    def _tokens(self, columns: TokenRow) -> Tokenized:
        self._check_known(ids for name, ids in columns.items() if name != "labels" and ids)
        if any(min(ids, default=0) < 0 for name, ids in columns.items() if name != "labels"):
            raise BrokenRow("it has a negative token id.")
        if "input_ids" in columns:
            return self._cut([columns | {"labels": [NO_LOSS, *columns["labels"][1:]]}], set())
        prompt, chosen, rejected = columns.values()
        if not (prompt and chosen and rejected):
            raise UselessRow("empty reply" if prompt else "empty prompt")
        return self._cut_pair(prompt + chosen, prompt + rejected, len(prompt), set())

    def _opened(self, messages: list[Message], tools: Tools, config: DatasetConfig, remarks: Remarks) -> list[Message]:
        if config.system_prompt and all(message["role"] != "system" for message in messages[:1]):
            messages = [{"role": "system", "content": config.system_prompt}, *messages]
        remarks += [BRIDGED[feature] for feature in sorted(self._template.bridged(messages, tools))]
        return messages

    def _framed(self, marked: Marked) -> tuple[list[int], list[Span]]:
        """Text that no template touches gets BOS if one is due, and EOS if it is learnt to the end and has none."""
        ids, spans = self._encoder.with_spans(marked.text, marked.spans)
        if marked.spans[-1][1] == len(marked.text) and self._encoder.control_ids.isdisjoint(ids[-1:]):
            ids, spans = [*ids, self._eos], [*spans, (len(ids), len(ids) + 1)]
        bos = self._bos * (ids[:1] != self._bos)
        return bos + ids, [(start + len(bos), end + len(bos)) for start, end in spans]

    def _cut(self, sequences: list[TokenRow], controls: set[str]) -> Tokenized:
        """What follows a sequence's last token with loss teaches nothing, so it goes too."""
        length = max(_taught_length(sequence["labels"]) for sequence in sequences)
        if not length:
            raise UselessRow("no token has loss")
        ends = (_taught_length(sequence["labels"][: self.max_length]) for sequence in sequences)
        kept = [{name: ids[:end] for name, ids in row.items()} for row, end in zip(sequences, ends, strict=True) if end]
        if not kept:
            raise DoesNotFit(TOO_LONG, length)
        return Tokenized(kept, length, controls)

    def _cut_pair(self, chosen: list[int], rejected: list[int], start: int, controls: set[str]) -> Tokenized:
        if chosen == rejected:
            raise UselessRow("chosen equals rejected")
        # A token can straddle the start of a reply on one side only; the prompt is what both sides share.
        start = next((index for index in range(start) if chosen[index] != rejected[index]), start)
        if start == 0:
            raise UselessRow("empty prompt")
        limit, length = self.max_length, max(len(chosen), len(rejected))
        if chosen[:limit] == rejected[:limit]:
            raise DoesNotFit(TOO_LONG if start >= limit else SAME_WHEN_CUT, length)
        pair = {"prompt_ids": chosen[:start], "chosen_ids": chosen[start:limit], "rejected_ids": rejected[start:limit]}
        return Tokenized([pair], length, controls)

    def _check_known(self, sequences: Iterable[list[int]]) -> None:
        if (highest := max(map(max, sequences), default=0)) >= self._size:
            raise BrokenRow(
                f"it has the token id {highest}, but the model has {self._size:,} tokens. "
                "Tokenize with this model's tokenizer, or name the token in model.add_tokens."
            )


def _replies_to_learn(chat: Chat, train_on: str) -> list[int]:
    messages = chat.messages
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        raise UselessRow("no reply")
    # A greeting that opens a chat answers nothing, so it is context only.
    first = next((at for at, index in enumerate(replies) if _has_prompt(messages[:index])), None)
    if first is None:
        raise UselessRow("empty prompt")
    replies = [index for index in replies[first:] if index >= len(messages) - (chat.completion or len(messages))]
    replies = [
        index for index in (replies[-1:] if train_on == "last_reply" else replies) if not _is_empty(messages[index])
    ]
    if not replies:
        raise UselessRow("empty reply")
    if train_on == "all":
        return replies[-1:]
    if replies := [index for index in replies if messages[index].get("weight") != 0]:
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


def _texts(messages: list[Message]) -> Iterable[str]:
    return (
        str(message[key])
        for message in messages
        for key in ("content", "reasoning_content", "tool_calls")
        if key in message
    )


def _is_empty(message: Message) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _has_prompt(messages: list[Message]) -> bool:
    """A system message is the prompt only where the user has no turn at all."""
    asked = [message for message in messages if message["role"] in ("user", "tool")]
    return not all(map(_is_empty, asked or [message for message in messages if message["role"] == "system"]))
