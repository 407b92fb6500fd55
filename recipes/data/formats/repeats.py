"""Recognise a cell that only repeats its row's example, as the `prompt` beside `messages` does in many datasets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from recipes.data.examples import Chat, Example, MarkedText, Pair, TextPair
from recipes.data.formats.bookkeeping import words_of
from recipes.data.formats.cells import is_blank, parse_list_or_object, verdict_in
from recipes.data.formats.columns import field_of
from recipes.data.formats.messages import holds_messages, is_message

# The order of such a column's items matters, even if the question names each of them.
_CHOICE_WORDS = {"choices", "options", "endings", "candidates"}


def only_repeats(column: Any, value: Any, example: Example) -> bool:
    """Return whether a cell is a part of the question, a whole reply or its final answer, or contains all the texts.

    Any other part of the reply does not count. It may be what the question is about, such as code that the reply
    corrects.
    """
    if verdict_in(value) is not None:  # a 0 or a "no" occurs in many texts by chance
        return False
    if not _CHOICE_WORDS.isdisjoint(words_of(column)):
        return False

    questions, replies = _questions_and_replies(example)
    if isinstance(value, str) and _contains_every_paragraph(value, questions + replies):
        return True

    searched = questions
    if holds_messages(value) or any(field_of(word) in ("completion", "reasoning") for word in words_of(column)):
        searched = questions + replies
    whole_replies = {reply.strip() for reply in replies}
    for piece in _texts_inside(value):
        if piece not in whole_replies and not any(_contains_phrase(text, piece) for text in searched):
            return False
    return True


def _questions_and_replies(example: Example) -> tuple[list[str], list[str]]:
    """Return the texts that an example gives the model, and the texts of its replies with their reasoning."""
    match example:
        case Chat():
            messages = example.messages
        case Pair():
            messages = example.prompt + example.chosen + example.rejected
        case TextPair(prompt, chosen, rejected):
            return [prompt], [chosen, rejected]
        case _:
            assert isinstance(example, MarkedText)
            return [example.text], []

    questions = []
    replies = []
    for message in messages:
        if message["role"] == "assistant":
            replies += [message[key] for key in ("content", "reasoning_content") if key in message]
        else:
            questions.append(message["content"])
    return questions, replies


def _contains_every_paragraph(whole: str, texts: list[str]) -> bool:
    return all(paragraph.strip() in whole for text in texts for paragraph in text.split("\n\n"))


def _texts_inside(value: Any) -> Iterator[str]:
    """Yield every non-blank text inside a value, however deeply nested, except the roles of messages."""
    if isinstance(value, str):
        value = parse_list_or_object(value) or value
    if is_message(value):
        value = [item for key, item in value.items() if key not in ("role", "from")]
    elif isinstance(value, Mapping):
        value = list(value.values())

    if isinstance(value, list | tuple):
        for item in value:
            yield from _texts_inside(item)
    elif not is_blank(value):
        yield str(value).strip()


def _contains_phrase(text: str, phrase: str) -> bool:
    """Return whether `phrase` occurs in `text` as whole words, and not merely inside longer words."""
    start = text.find(phrase)
    while start >= 0:
        end = start + len(phrase)
        neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
        if not any(letter.isascii() and letter.isalnum() for letter in neighbours):
            return True
        start = text.find(phrase, start + 1)
    return False
