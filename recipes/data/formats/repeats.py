"""Tells a cell that says nothing beyond its row's example, as many datasets' `prompt` beside their `messages` does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from recipes.data.examples import Chat, Example, Marked, Pair, TextPair
from recipes.data.formats.bookkeeping import words_of
from recipes.data.formats.cells import is_blank, parsed, verdict_in
from recipes.data.formats.columns import field_of
from recipes.data.formats.messages import holds_messages, is_message

_OF_CHOICES = {"choices", "options", "endings", "candidates"}  # whose order matters, even if the question names each


def only_repeats(column: Any, value: Any, example: Example) -> bool:
    """Whether the cell is a part of the question, a whole reply or its final answer, or is made of all the texts.

    Any other part of the reply may be what the question is about, as the code is that a reply corrects.
    """
    if verdict_in(value) is not None or not _OF_CHOICES.isdisjoint(words_of(column)):  # a 0 is in many texts
        return False
    asked, replies = _texts(example)
    if isinstance(value, str) and all(part.strip() in value for text in asked + replies for part in text.split("\n\n")):
        return True
    if holds_messages(value) or any(field_of(word) in ("completion", "reasoning") for word in words_of(column)):
        asked += replies
    whole_replies = set(map(str.strip, replies))
    return all(piece in whole_replies or any(_has_words(text, piece) for text in asked) for piece in _pieces(value))


def _texts(example: Example) -> tuple[list[str], list[str]]:
    """Those of its question, and those of its replies."""
    match example:
        case Chat():
            messages = example.messages
        case Pair():
            messages = example.prompt + example.chosen + example.rejected
        case TextPair(prompt, chosen, rejected):
            return [prompt], [chosen, rejected]
        case _:
            assert isinstance(example, Marked)
            return [example.text], []
    replies = [message for message in messages if message["role"] == "assistant"]
    return (
        [message["content"] for message in messages if message["role"] != "assistant"],
        [reply[key] for reply in replies for key in ("content", "reasoning_content") if key in reply],
    )


def _pieces(value: Any) -> Iterator[str]:
    """The texts inside a value, without the roles of any messages."""
    if isinstance(value, str):
        value = parsed(value) or value
    if is_message(value):
        value = [item for key, item in value.items() if key not in ("role", "from")]
    elif isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _pieces(item)
    elif not is_blank(value):
        yield str(value).strip()


def _has_words(text: str, words: str) -> bool:
    """Whether they stand in the text, and not merely inside longer words."""
    at = text.find(words)
    while at >= 0:
        beside = text[max(at - 1, 0) : at] + text[at + len(words) : at + len(words) + 1]
        if not any(letter.isascii() and letter.isalnum() for letter in beside):
            return True
        at = text.find(words, at + 1)
    return False
