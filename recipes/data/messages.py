"""Turns cells into text and messages, whichever tool wrote them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from recipes.data.examples import BrokenRow, Message, Tools

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
}
_KEPT = ("name", "tool_call_id", "reasoning_content", "thinking", "weight")
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def as_text(value: Any, field: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes NaN for an empty cell
        return ""
    if isinstance(value, str):
        return _encodable(value, field)
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    raise BrokenRow(f"{field} is a {type(value).__name__}, where text is expected. Mend it there.")


def as_messages(value: Any, field: str, role: str | None = None) -> list[Message]:
    """One message or several. Plain text is a message from `role`, where the field implies one."""
    if isinstance(value, str) and (role is None or holds_messages(value)):
        value = _decoded(value, field)  # a CSV cell holds a list as JSON
    if hasattr(value, "tolist"):  # a data frame holds it as an array
        value = value.tolist()
    if isinstance(value, Mapping):
        value = value.get("messages", [value])
    if isinstance(value, list | tuple):
        return [_message(item, f"{field}[{index}]") for index, item in enumerate(value)]
    if role is None:
        raise BrokenRow(f"{field} is not a list of messages. Mend it there.")
    return [{"role": role, "content": as_text(value, field)}]


def holds_messages(text: str) -> bool:
    """Whether a cell of text is a list of messages in JSON, rather than a prompt or reply that happens to be JSON."""
    try:
        items = json.loads(text) if text.lstrip().startswith("[") else []
    except ValueError:
        return False
    return bool(items) and all(
        isinstance(item, dict)
        and str(item.get("role", item.get("from"))) in _ROLES
        and {"content", "value"} & set(item)
        for item in items
    )


def from_transcript(text: str, field: str) -> list[Message]:
    """The turns of a `Human: ... Assistant: ...` transcript."""
    lead, *parts = _SPEAKER.split(text)
    if lead.strip() or not parts:
        raise BrokenRow(f"{field} has no prompt. Add a prompt column, or name yours: dataset.columns.prompt=NAME")
    return [_message({"role": who, "content": said}, field) for who, said in zip(parts[::2], parts[1::2], strict=True)]


def from_history(value: Any, field: str) -> list[Message]:
    """Earlier turns, as messages or as [question, answer] pairs."""
    turns = _as_list(value, field)
    if all(isinstance(turn, Mapping) for turn in turns):
        return as_messages(turns, field)
    pairs = [_as_list(turn, field) for turn in turns]
    if any(len(pair) != 2 for pair in pairs):
        raise BrokenRow(f"{field} is not a list of [question, answer] pairs. Mend it there.")
    return [
        {"role": role, "content": as_text(said, field)}
        for pair in pairs
        for role, said in zip(("user", "assistant"), pair, strict=True)
    ]


def as_tools(value: Any, field: str) -> Tools:
    tools = _as_list(value, field)
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise BrokenRow(f"{field} is not a list of tools' schemas. Mend it there.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _message(item: Any, field: str) -> Message:
    if not isinstance(item, Mapping):
        raise BrokenRow(f'{field} is not a message such as {{"role": "user", "content": "Hello"}}. Mend it there.')
    speaker = str(item.get("role") or item.get("from")).strip().lower()
    if speaker not in _ROLES:
        raise BrokenRow(f"{field} has the role {speaker}. Use system, user, assistant or tool.")
    if not {"content", "value", "tool_calls", "function_call"} & set(item):
        raise BrokenRow(f"{field} has no content. Mend it there.")
    content = item["content"] if item.get("content") is not None else item.get("value")
    calls = item.get("tool_calls") if item.get("function_call") is None else item["function_call"]
    if speaker == "function_call":
        content, calls = "", content
    message: Message = {"role": _ROLES[speaker], "content": _content(content, field)}
    if calls := _as_list(calls, f"{field}.tool_calls"):
        message["tool_calls"] = [_tool_call(call, f"{field}.tool_calls") for call in calls]
    return message | {key: item[key] for key in _KEPT if item.get(key) is not None}


def _content(content: Any, field: str) -> str:
    if not isinstance(content, list):
        return as_text(content, field)
    if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        raise BrokenRow(f"{field} has a part that is not text. Only text can be trained on, so take it out.")
    return "".join(as_text(part.get("text"), field) for part in content)


def _tool_call(call: Any, field: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise BrokenRow(f"{field} has a call without a name. Mend it there.")
    arguments = function.get("arguments") or {}
    arguments = _decoded(arguments, field) if isinstance(arguments, str) else arguments
    named = {"id": call["id"]} if call.get("id") else {}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _as_list(value: Any, field: str) -> list[Any]:
    if isinstance(value, str):
        value = _decoded(value, field) if value.strip() else None
    if hasattr(value, "tolist"):
        value = value.tolist()
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _decoded(text: str, field: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise BrokenRow(f"{field} is text, where JSON is expected. Mend it there.") from None


def _encodable(text: str, field: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:  # JSON can spell half of an emoji, which no tokenizer takes
        raise BrokenRow(f"{field} holds half of a Unicode surrogate pair. Mend it there.") from None
    return text
