"""The examples that a row can become once its format is known, and the errors and remarks that a row can give."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

# A message as chat templates take it: `role` and `content`, and perhaps `tool_calls` and `reasoning_content`.
# A `weight` of 0 turns its loss off. If it has `images`, the content has an `IMAGE` in the place of each image.
Message = dict[str, Any]
IMAGE = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's internal use
Tools = list[dict[str, Any]] | None
Span = tuple[int, int]  # a start and an exclusive end, in characters or in tokens
# One tokenized sequence or pair, under the trainer's names for its columns.
TokenRow = dict[str, list[int]]


@dataclass(frozen=True)
class Chat:
    """A conversation, which a chat template turns into text."""

    messages: list[Message]
    tools: Tools = None
    options: dict[str, Any] = field(default_factory=dict)  # variables for the chat template
    # How many of the last messages were given as the completion. The replies before them are only context.
    completion: int | None = None
    opening: str = ""  # if the chat is a prompt, the first words of the reply that the model is to continue


@dataclass(frozen=True)
class Pair:
    """A conversation with a better and a worse reply."""

    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    tools: Tools = None
    options: dict[str, Any] = field(default_factory=dict)  # variables for the chat template


@dataclass(frozen=True)
class TextPair:
    """A plain text with a better and a worse continuation. No chat template is applied."""

    prompt: str
    chosen: str
    rejected: str


@dataclass(frozen=True)
class Document:
    """A plain text, all of which carries loss."""

    text: str


@dataclass(frozen=True)
class MarkedText:
    """A text exactly as the model will see it, and the spans of characters that carry loss."""

    text: str
    spans: tuple[Span, ...]


@dataclass(frozen=True)
class Tokens:
    """A row that was already tokenized in its file."""

    columns: TokenRow


Example = Chat | Pair | TextPair | Document | MarkedText | Tokens
AnExample = TypeVar("AnExample", bound=Example)


def without_final_replies(messages: list[Message]) -> list[Message]:
    """Return the messages without the assistant's messages at their end."""
    end = len(messages)
    while end > 0 and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end]


class SplitChat(NamedTuple):
    """A chat divided into its prompt and its final replies."""

    asked: list[Message]  # the messages that await a reply
    opening: str  # the assistant's words at the end of the row's prompt, which the reply continues
    replies: list[Message]


def split_chat(chat: Chat) -> SplitChat:
    """Divide a chat at the assistant's final messages. Any of them before `chat.completion` form the opening."""
    asked = without_final_replies(chat.messages)
    first_reply = len(asked)
    if chat.completion is not None:
        first_reply = max(first_reply, len(chat.messages) - chat.completion)
    opening = "".join(message["content"] for message in chat.messages[len(asked) : first_reply])
    return SplitChat(asked, opening, chat.messages[first_reply:])


def with_system_prompt(messages: list[Message], text: str | None) -> list[Message]:
    """Return the messages with `text` as a system message in front, unless they open with a system message."""
    if not text or (messages and messages[0]["role"] == "system"):
        return messages
    return [{"role": "system", "content": text}, *messages]


def messages_of(example: Example) -> list[Message]:
    """Return all messages of a chat, or the prompt of a pair. Only these can have images. Other examples have none."""
    if isinstance(example, Chat):
        return example.messages
    if isinstance(example, Pair):
        return example.prompt
    return []


def with_messages(example: AnExample, messages: list[Message]) -> AnExample:
    """Return a copy of a chat with other messages, or of a pair with another prompt."""
    if isinstance(example, Chat):
        return replace(example, messages=messages)
    assert isinstance(example, Pair)
    return replace(example, prompt=messages)


def images_in(example: Example) -> list[Any]:
    """Return the example's images: as the row gave them, or as references once `with_read_images` has read them."""
    return [image for message in messages_of(example) for image in message.get("images", ())]


def with_read_images(example: AnExample, read: Callable[[Any], Any]) -> AnExample:
    """Return the example with each of its images replaced by `read(image)`."""
    if not images_in(example):
        return example
    messages = []
    for message in messages_of(example):
        if "images" in message:
            message = message | {"images": [read(image) for image in message["images"]]}
        messages.append(message)
    return with_messages(example, messages)


class HasImages(Exception):
    """A row has an image, but the rows were being prepared as text. The message is the row's place in its file."""


class BrokenRow(Exception):
    """A row cannot be understood. The message is printed after the row's place in its file."""


class PartlyRead(BrokenRow):
    """A row is broken, but some of its cells could be read. `predict` writes those cells to its output."""

    def __init__(self, problem: str, cells: dict[str, Any]) -> None:
        super().__init__(problem, cells)
        self.cells = cells

    def __str__(self) -> str:
        return str(self.args[0])


class AmbiguousRow(Exception):
    """A row could be read in several ways. So could its whole file, so the row is never skipped as a broken row is."""


class UselessRow(Exception):
    """A row is understood but has nothing to teach. It is dropped, and counted with the message as the reason."""


class Remark(NamedTuple):
    """A note or a warning about a row. Rows are counted by the remark's text, so the text must not quote the row."""

    text: str
    is_warning: bool = False


Remarks = list[Remark]
