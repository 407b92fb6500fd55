"""Turn cells into chat messages, whichever tool or service wrote them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from recipes.data.examples import IMAGE, Message
from recipes.data.formats.cells import Cell, is_blank, parse_list_or_object, snake_case
from recipes.data.formats.columns import Cells, match_columns
from recipes.data.formats.content_parts import LOSS_FLAGS, check_role_may_have_images, with_content
from recipes.data.formats.tools import read_call, read_result

# The role that each speaker's name means. The role "call" exists only in this module: `_append_or_merge` makes such
# a message the assistant's.
_ROLE_BY_SPEAKER = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatbot", "ai", "chatgpt"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(
        ("tool", "function", "observation", "observations", "tool_response", "function_response", "ipython"), "tool"
    ),
}
_PLAIN_ROLES = ("user", "assistant", "system")
_REPLYING_ROLES = ("assistant", "call")

_ROLE_KEYS = ("role", "from", "author", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message")
_CALL_KEYS = ("tool_calls", "function_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_COPIED_KEYS = ("name", "tool_call_id")
_KNOWN_KEYS = {"images", *_ROLE_KEYS, *_CONTENT_KEYS, *_CALL_KEYS, *_REASONING_KEYS, *LOSS_FLAGS, *_COPIED_KEYS}
_HARMLESS_KEYS = {"id", "type", "timestamp", "language", "lang", "metadata", "index", "status", "phase"}

# The types of the items of OpenAI's Responses API that have no role.
_RESPONSES_ITEM_TYPE = re.compile(r"(?P<call>(function|custom_tool)_call)(?P<result>_output)?|reasoning")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_TRANSCRIPT_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|User|Assistant|System): ?")


def is_message(value: Any) -> bool:
    """Return whether a value is an object with a key for a role and a key for content or calls."""
    if not isinstance(value, Mapping):
        return False
    keys = {str(key).strip().lower() for key in value}
    return not keys.isdisjoint(_ROLE_KEYS) and not keys.isdisjoint((*_CONTENT_KEYS, *_CALL_KEYS))


def is_message_with_known_role(value: Any) -> bool:
    """Return whether a value is a message, and one of its values names a known speaker such as `human` or `gpt`."""
    return is_message(value) and any(str(item).lower() in _ROLE_BY_SPEAKER for item in value.values())


def holds_messages(value: Any) -> bool:
    """Return whether a prompt or a reply is given as messages, rather than as text or data that looks like them.

    Text counts only if it spells a list or an object in which every item is surely a message.
    """
    if not isinstance(value, str):
        return any(
            _has_role_or_from_key(item) or is_message_with_known_role(item) or _responses_item_type(item)
            for item in _possible_messages(value)
        )

    stored = parse_list_or_object(value)
    if not stored:
        return False
    items = _possible_messages(stored)
    return bool(items) and all(
        (_has_role_or_from_key(item) and is_message_with_known_role(item)) or _responses_item_type(item)
        for item in items
    )


def read_messages(cell: Cell) -> list[Message]:
    """Return the conversation in a cell: a transcript, a list of messages or texts, or an object with `messages`."""
    if isinstance(cell.value, str) and is_transcript(cell.value):
        return read_transcript(cell)

    cell = cell.decoded()
    if cell.at("messages").value is not None:
        return _system_message_beside(cell) + read_messages(cell.at("messages"))

    items = cell.items()
    if items and all(isinstance(item.value, str) for item in items):
        cell.note("has no roles, so its texts are taken to be the user's and the assistant's in turn")
        return [{"role": _PLAIN_ROLES[index % 2], "content": item.text()} for index, item in enumerate(items)]

    messages: list[Message] = []
    for item in items:
        for message in _read_item(item):
            _append_or_merge(messages, message)
    return messages


def read_text_or_messages(cell: Cell, role: str) -> list[Message]:
    """Return the messages in a cell if it holds any, or else one message from `role` with the cell's text."""
    if holds_messages(cell.value):
        return read_messages(cell)
    if cell.value == []:
        return [{"role": role, "content": ""}]
    return [{"role": role, "content": cell.text()}]


def read_system_prompt(cell: Cell) -> str:
    """Return the text of a system prompt that stands apart from the messages. Some services give it in parts."""
    if not isinstance(cell.value, Mapping | list):
        return cell.text()

    content = cell if isinstance(cell.value, list) else cell.at(*_CONTENT_KEYS)
    if content.value is None and cell.value:
        raise cell.error("has no text", "Give the system prompt as text.")
    return with_content({"role": "system"}, content)[-1]["content"]


def is_transcript(text: str) -> bool:
    """Return whether a text is a conversation written as `Human: ... Assistant: ...`."""
    return bool(_TRANSCRIPT_SPEAKER.match(text)) and "\n\nAssistant:" in text


def read_transcript(cell: Cell) -> list[Message]:
    """Return the turns of a `Human: ... Assistant: ...` transcript as messages."""
    _, *pieces = _TRANSCRIPT_SPEAKER.split(cell.text())
    speakers = pieces[::2]
    texts = pieces[1::2]
    return [
        {"role": _ROLE_BY_SPEAKER[speaker.lower()], "content": text}
        for speaker, text in zip(speakers, texts, strict=True)
    ]


def _append_or_merge(messages: list[Message], message: Message) -> None:
    """Append a message to the list, or merge it into the last reply if it continues that reply.

    Some formats give a reply's thought, its text and each of its calls as items of their own.
    """
    is_call = message["role"] == "call"
    if is_call:
        message = message | {"role": "assistant"}
    if message["role"] != "assistant" or not messages or messages[-1]["role"] != "assistant":
        messages.append(message)
        return

    last = messages[-1]
    last_is_only_a_thought = "reasoning_content" in last and not last["content"] and "tool_calls" not in last
    is_only_a_call = is_call and not message["content"] and not message.get("reasoning_content")
    if last_is_only_a_thought and last.get("weight") == message.get("weight"):
        thoughts = [item["reasoning_content"] for item in (last, message) if "reasoning_content" in item]
        messages[-1] = message | {"reasoning_content": "\n\n".join(thoughts)}
    elif is_only_a_call and message.get("weight") in (None, last.get("weight")):
        last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
    else:
        messages.append(message)


def _responses_item_type(item: Any) -> re.Match[str] | None:
    """Return the matched type of a call, a result or a reasoning item of OpenAI's Responses API, or else None."""
    if not isinstance(item, Mapping) or "role" in item or item.keys().isdisjoint(("call_id", "summary")):
        return None
    return _RESPONSES_ITEM_TYPE.fullmatch(str(item.get("type")))


def _read_responses_item(cell: Cell, item_type: re.Match[str]) -> list[Message]:
    """Return the message for a result, a call or a reasoning item of OpenAI's Responses API. No reasoning gives []."""
    if item_type["result"]:
        return [read_result(cell)]
    if item_type["call"]:
        return [{"role": "call", "content": "", "tool_calls": [read_call(cell)]}]

    parts = cell.at("content").items()
    if not parts:
        parts = cell.at("summary").items()
        cell.note("has reasoning that is encrypted or summarised, so only its summary is learnt", is_warning=True)
    thought = "\n\n".join(part.at("text").text() for part in parts)
    if not thought.strip():
        return []
    return [{"role": "assistant", "content": "", "reasoning_content": thought}]


def _possible_messages(value: Any) -> list[Any]:
    """Return the items that could be messages: those of a list, those under `messages`, or a lone object itself."""
    if isinstance(value, Mapping):
        value = value.get("messages", [value])
    if isinstance(value, list | tuple):
        return list(value)
    return []


def _has_role_or_from_key(item: Any) -> bool:
    """Return whether an item is a message with `role` or `from`. Plain data often has an `author` or a `speaker`."""
    return is_message(item) and any(str(key).lower() in ("role", "from") for key in item)


def _system_message_beside(cell: Cell) -> list[Message]:
    """Return the system message of an object that wraps `messages`, or []. Warn of the object's unused keys."""
    for key, value in cell.value.items():
        if key not in ("messages", "system", "tools", "parallel_tool_calls", *_HARMLESS_KEYS) and not is_blank(value):
            cell.note(f"has the key {key}, which is not used", is_warning=True)

    text = read_system_prompt(cell.at("system"))
    if not text.strip():
        return []
    return [{"role": "system", "content": text}]


def _read_item(cell: Cell) -> list[Message]:
    """Return the messages in one item of a conversation: one, unless it is a whole exchange or holds tool results."""
    item = cell.value
    if type(item) is dict and len(item) == 2 and item.get("role") in _PLAIN_ROLES and type(item.get("content")) is str:
        return [{"role": item["role"], "content": cell.at("content").text()}]  # by far the commonest, so kept quick

    if isinstance(item, list | tuple) and len(item) == 2:
        question, reply = cell.items()
        return [{"role": "user", "content": question.text()}, {"role": "assistant", "content": reply.text()}]
    if not isinstance(item, Mapping):
        raise cell.error('is not a message such as {"role": "user", "content": "Hello"}')

    item_type = _responses_item_type(item)
    if item_type:
        return _read_responses_item(cell, item_type)

    cell = cell.with_value({snake_case(key): value for key, value in item.items()})
    speaker = cell.at(*_ROLE_KEYS).value
    if speaker is None:
        return _read_exchange(cell)
    role = _ROLE_BY_SPEAKER.get(str(speaker).strip().lower().replace("-", "_"))
    if role is None:
        raise cell.error(f"has the role {speaker}", "Use system, user, assistant or tool.")

    _check_keys(cell)
    return _read_message(cell, role)


def _check_keys(message: Cell) -> None:
    """Raise `BrokenRow` if a message has no key for content, calls or reasoning. Remark on each unknown key."""
    if message.value.keys().isdisjoint((*_CONTENT_KEYS, *_CALL_KEYS, *_REASONING_KEYS)):
        raise message.error("has no content")
    for key, value in message.value.items():
        if key not in _KNOWN_KEYS and not is_blank(value):
            message.note(f"has messages with the key {key}, which is not used", is_warning=key not in _HARMLESS_KEYS)


def _read_message(cell: Cell, role: str) -> list[Message]:
    """Return the message from `role` that a cell holds, preceded by any tool results that its content contains."""
    message: Message = {"role": role}
    for key in _COPIED_KEYS:
        text = cell.at(key).text()
        if text:
            message[key] = text

    is_loss_off = any(_turns_loss_off(cell.at(key), role) for key in LOSS_FLAGS if key in cell.value)
    if is_loss_off and role in _REPLYING_ROLES:
        message["weight"] = 0

    reasoning = with_content({"role": role}, cell.at(*_REASONING_KEYS))[-1]["content"]
    if reasoning.strip():
        message["reasoning_content"] = reasoning

    content = cell.at(*_CONTENT_KEYS)
    calls = cell.at(*_CALL_KEYS).items()
    if role == "call" and not calls:
        calls, content = _split_calls_from_text(content)
    if calls or role == "call":
        message["tool_calls"] = [read_call(call) for call in calls]

    *results, message = with_content(message, content)
    images = cell.at("images")
    if images.value:
        message = _with_leading_images(message, images, role)
    return [*results, message]


def _with_leading_images(message: Message, cell: Cell, role: str) -> Message:
    """Return the message with the images of its `images` key placed before its text. Ollama writes images this way."""
    items = cell.items() if isinstance(cell.value, list) else [cell]
    check_role_may_have_images(role, items[0])
    images = [item.value for item in items]
    return message | {"content": IMAGE * len(images) + message["content"], "images": images + message.get("images", [])}


def _split_calls_from_text(content: Cell) -> tuple[list[Cell], Cell]:
    """Split the content of a `function_call` message into its calls and the text beside them.

    LLaMA-Factory lets a thought or some text stand beside the JSON of a call.
    """
    if not isinstance(content.value, str) or parse_list_or_object(content.value) is not None:
        return content.items(), content.with_value(None)

    thought, closing_tag, after_thought = content.text().rpartition("</think>")
    text = thought + closing_tag
    call_texts = _TAGGED_CALL.findall(after_thought)
    if call_texts:
        text += _TAGGED_CALL.sub("", after_thought)
    else:
        call_texts = [after_thought]

    calls = []
    for call_text in call_texts:
        calls += content.with_value(call_text).items()
    return calls, content.with_value(text.strip())


def _read_exchange(cell: Cell) -> list[Message]:
    """Return the messages of an object that holds a question with its answer, such as {"input": ..., "output": ...}."""
    cells = Cells(cell.value, match_columns(cell.value, {}), cell.remarks)
    if "prompt" not in cells or "completion" not in cells:
        raise cell.error("has no role", 'A message is such as {"role": "user", "content": "Hello"}.')

    messages = []
    system_prompt = cells["system"].text()
    if system_prompt:
        messages.append({"role": "system", "content": system_prompt})
    messages.append({"role": "user", "content": cells["prompt"].text()})
    messages.append({"role": "assistant", "content": cells["completion"].text()})

    for key in cell.value:
        if key not in cells.used:
            cell.note(f"has turns with the key {key}, which is not used", is_warning=key not in _HARMLESS_KEYS)
    return messages


def _turns_loss_off(flag: Cell, role: str) -> bool:
    """Return whether a flag such as `weight: 0` or `masked: true` turns off the loss on a message from `role`.

    Remark on a flag that asks for something else that cannot be done: a fractional weight, or loss on a question.
    """
    if flag.is_blank:
        return False
    weight = flag.number()
    if weight is None:
        raise flag.error("is neither true, false nor a number")
    if flag.path.endswith(".masked"):  # this flag means the opposite of the others
        weight = float(not weight)

    if weight not in (0, 1):
        flag.note("gives messages weights other than 0 and 1, which count as 1", is_warning=True)
    if weight and role not in _REPLYING_ROLES:
        flag.note("asks for loss on messages that are not replies. Only dataset.train_on=all gives them any")
    return weight == 0
