"""What a row can be once its format is known, and what can be wrong with one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

# As chat templates take them: `role` and `content`, and perhaps `tool_calls` and `reasoning_content`.
# A `weight` of 0 turns loss off. With `images`, the content has an `IMAGE` in the place of each.
Message = dict[str, Any]
IMAGE = "\ufdd0"  # a noncharacter, which Unicode keeps for such uses
Tools = list[dict[str, Any]] | None
Span = tuple[int, int]
# One sequence or pair, under the trainer's names for its columns.
TokenRow = dict[str, list[int]]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: Tools = None
    options: dict[str, Any] = field(default_factory=dict)  # variables for the chat template
    # How many of the last messages were given as the completion. The replies before them are only context.
    completion: int | None = None
    opening: str = ""  # of the reply that it awaits, where it is a prompt


@dataclass(frozen=True)
class Pair:
    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    tools: Tools = None
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TextPair:
    """Two ways to go on from some text, which no template touches."""

    prompt: str
    chosen: str
    rejected: str


@dataclass(frozen=True)
class Document:
    text: str


@dataclass(frozen=True)
class Marked:
    """Text as the model will see it, and the spans of it that carry loss."""

    text: str
    spans: tuple[Span, ...]


@dataclass(frozen=True)
class Tokens:
    """A row that came tokenized."""

    columns: TokenRow


Example = Chat | Pair | TextPair | Document | Marked | Tokens
AnExample = TypeVar("AnExample", bound=Example)


def before_reply(messages: list[Message]) -> list[Message]:
    """Without the assistant's messages at the end."""
    return messages[: max((at for at, said in enumerate(messages, 1) if said["role"] != "assistant"), default=0)]


class SplitChat(NamedTuple):
    asked: list[Message]  # the messages that await a reply
    opening: str  # the assistant's words at the end of the row's prompt, which the reply goes on from
    replies: list[Message]


def split_chat(chat: Chat) -> SplitChat:
    asked = before_reply(chat.messages)
    first_reply = len(asked) if chat.completion is None else max(len(asked), len(chat.messages) - chat.completion)
    opening = "".join(message["content"] for message in chat.messages[len(asked) : first_reply])
    return SplitChat(asked, opening, chat.messages[first_reply:])


def with_system_prompt(messages: list[Message], text: str | None) -> list[Message]:
    """Unless they open with one of their own."""
    has_own = messages and messages[0]["role"] == "system"
    return [{"role": "system", "content": text}, *messages] if text and not has_own else messages


def images_in(example: Example) -> list[Any]:
    """As the row gave them, until `with_read_images` has made references of them."""
    return [image for message in asked_in(example) for image in message.get("images", ())]


def with_read_images(example: AnExample, read: Callable[[Any], Any]) -> AnExample:
    if not images_in(example):
        return example
    read_in = [
        said | {"images": list(map(read, said["images"]))} if "images" in said else said for said in asked_in(example)
    ]
    return with_asked(example, read_in)


def asked_in(example: Example) -> list[Message]:
    """The messages that can have images."""
    return example.messages if isinstance(example, Chat) else example.prompt if isinstance(example, Pair) else []


def with_asked(example: AnExample, messages: list[Message]) -> AnExample:
    return replace(example, **{"messages" if isinstance(example, Chat) else "prompt": messages})  # type: ignore[arg-type]


class HasImages(Exception):
    """The place of the first row with one, where rows were being prepared as text."""


class BrokenRow(Exception):
    """A row that cannot be understood. Its message follows the row's place in its file."""


class PartlyRead(BrokenRow):
    """A broken row with those of its cells that could be read, which `predict` writes back."""

    def __init__(self, problem: str, cells: dict[str, Any]) -> None:
        super().__init__(problem, cells)
        self.cells = cells

    def __str__(self) -> str:
        return str(self.args[0])


class OpenQuestion(Exception):
    """A row with several meanings. That holds for its whole file, so it is never skipped as a broken one is."""


class UselessRow(Exception):
    """A row that is understood but has nothing to teach. It is dropped, and counted under this reason."""


class Remark(NamedTuple):
    """Something about a row that its owner should hear of. Rows are counted by it, so it quotes none of them."""

    text: str
    is_warning: bool = False


Remarks = list[Remark]
