"""Turns examples into token ids, with loss on the right ones and within the length limit."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import TYPE_CHECKING

from recipes.core.config import DatasetConfig
from recipes.core.run import NO_LOSS
from recipes.data.examples import Chat, Document, Example, Message, Pair, UselessRow
from recipes.data.rendering import Rendered, Renderer, Span

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Sequence = dict[str, list[int]]
TOO_LONG = "the prompt fills max_length"


@dataclass(frozen=True)
class Tokenized:
    """What one row became. A long document, or a chat whose template rewrites turns, gives several sequences."""

    sequences: list[Sequence]
    truncated: bool = False


class Labeller:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: DatasetConfig, max_length: int) -> None:
        self._tokenizer, self._config, self._max_length = tokenizer, config, max_length
        self._renderer = Renderer(tokenizer)
        self._adds_bos = tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id

    @property
    def stop_token_id(self) -> int:
        return self._tokenizer.convert_tokens_to_ids(self._renderer.stop_token)

    def tokenize(self, example: Example) -> Tokenized:
        if isinstance(example, Document):
            return self._document(example)
        return self._chat(example) if isinstance(example, Chat) else self._pair(example)

    def _chat(self, chat: Chat) -> Tokenized:
        messages = self._with_system_prompt(chat.messages)
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if not replies:
            raise UselessRow("no reply")
        # A greeting that opens a chat answers nothing, so it is context only.
        replies = [index for index in replies if _has_prompt(messages[:index])]
        if not replies:
            raise UselessRow("empty prompt")
        replies = replies[-1:] if self._config.train_on == "last_reply" else replies
        replies = [index for index in replies if messages[index].get("weight") != 0 and not _is_empty(messages[index])]
        if not replies:
            raise UselessRow("empty reply")

        sequences, truncated = [], False
        for rendered in self._renderer.chat(messages, replies, chat.tools):
            ids, spans = self._encode(rendered)
            labels = [NO_LOSS] * len(ids)
            for start, end in [(0, len(ids))] if self._config.train_on == "all" else spans:
                labels[start:end] = ids[start:end]
            truncated |= len(ids) > self._max_length
            sequence = _sequence(ids[: self._max_length], labels[: self._max_length])
            if any(label != NO_LOSS for label in sequence["labels"]):
                sequences.append(sequence)
        if not sequences:
            raise UselessRow(TOO_LONG)
        return Tokenized(sequences, truncated)

    def _pair(self, pair: Pair) -> Tokenized:
        if not _has_prompt(pair.prompt):
            raise UselessRow("empty prompt")
        if all(map(_is_empty, pair.chosen)) or all(map(_is_empty, pair.rejected)):
            raise UselessRow("empty reply")
        prompt = self._with_system_prompt(pair.prompt)
        (chosen, chosen_spans), (rejected, rejected_spans) = (
            self._encode(self._renderer.reply(prompt, side, pair.tools)) for side in (pair.chosen, pair.rejected)
        )
        if chosen == rejected:
            raise UselessRow("chosen equals rejected")
        # A token can straddle the start of a reply on one side only; the prompt is what both sides share.
        start = min(chosen_spans[0][0], rejected_spans[0][0])
        start = next((index for index in range(start) if chosen[index] != rejected[index]), start)
        limit = self._max_length
        if chosen[:limit] == rejected[:limit]:
            raise UselessRow(TOO_LONG if start >= limit else "chosen equals rejected within max_length")
        sequence = {
            "prompt_ids": chosen[:start],
            "chosen_ids": chosen[start:limit],
            "rejected_ids": rejected[start:limit],
        }
        return Tokenized([sequence], truncated=max(len(chosen), len(rejected)) > limit)

    def _document(self, document: Document) -> Tokenized:
        """Blocks in which every token is predicted once. Each opens with BOS, or else with the token before it."""
        if not document.text.strip():
            raise UselessRow("empty text")
        bos, eos = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        ids = self._tokenizer.encode(document.text, add_special_tokens=False, verbose=False)
        ids = [bos] * (self._adds_bos and ids[:1] != [bos]) + ids + [eos] * (ids[-1:] != [eos])
        if len(ids) < 2:
            raise UselessRow("empty text")
        stride = self._max_length - 1
        blocks = (
            [bos if self._adds_bos else ids[start - 1], *ids[start : start + stride]]
            for start in range(1, len(ids), stride)
        )
        return Tokenized([_sequence(block, block) for block in blocks])

    def _with_system_prompt(self, messages: list[Message]) -> list[Message]:
        if not self._config.system_prompt or any(message["role"] == "system" for message in messages[:1]):
            return messages
        return [{"role": "system", "content": self._config.system_prompt}, *messages]

    def _encode(self, rendered: Rendered) -> tuple[list[int], list[Span]]:
        """The text's tokens, and the replies' spans among them. The template has written BOS, if one is due."""
        options = {"add_special_tokens": False, "verbose": False}
        if not self._tokenizer.is_fast:  # only fast tokenizers give offsets
            ids = self._tokenizer.encode(rendered.text, **options)
            counts = [
                [len(self._tokenizer.encode(rendered.text[:at], **options)) for at in span] for span in rendered.replies
            ]
            return ids, [(start, end) for start, end in counts]
        encoded = self._tokenizer(rendered.text, return_offsets_mapping=True, **options)
        starts, ends = zip(*encoded["offset_mapping"], strict=True)
        spans = [(bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)) for start, end in rendered.replies]
        return encoded["input_ids"], spans


def _sequence(ids: list[int], labels: list[int]) -> Sequence:
    return {"input_ids": ids, "labels": [NO_LOSS, *labels[1:]]}  # nothing predicts the first token


def _is_empty(message: Message) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _has_prompt(messages: list[Message]) -> bool:
    """A system message is the prompt only where the user has no turn at all."""
    asked = [message for message in messages if message["role"] in ("user", "tool")]
    return not all(map(_is_empty, asked or [message for message in messages if message["role"] == "system"]))
