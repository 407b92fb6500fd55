"""What a row can be once its format is known, and what can be wrong with one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

# As chat templates take them: `role` and `content`, and perhaps `tool_calls` and `reasoning_content`.
# A `weight` of 0 turns loss off.
Message = dict[str, Any]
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


class BrokenRow(Exception):
    """A row that cannot be understood. Its message follows the row's place in its file."""


class UselessRow(Exception):
    """A row that is understood but has nothing to teach. It is dropped, and counted under this reason."""


class Remark(NamedTuple):
    """Something about a row that its owner should hear of. Rows are counted by it, so it quotes none of them."""

    text: str
    is_warning: bool = False


Remarks = list[Remark]
