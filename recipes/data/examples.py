"""The three things that a row can be once its format is known, and the two ways in which it can fail to be one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

# As chat templates take them: `role` and `content`, and perhaps `tool_calls`. A `weight` of 0 turns loss off.
Message = dict[str, Any]
Tools = list[dict[str, Any]] | None


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: Tools = None


@dataclass(frozen=True)
class Pair:
    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    tools: Tools = None


@dataclass(frozen=True)
class Document:
    text: str


Example = Chat | Pair | Document


class BrokenRow(Exception):
    """A row that cannot be understood. It stops the run, with a message that follows the row's place in its file."""


class UselessRow(Exception):
    """A row that is understood but has nothing to teach. It is dropped, and counted under this reason."""
