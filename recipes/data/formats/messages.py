"""Turns cells into messages, whichever tool or service wrote them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from recipes.data.examples import IMAGE, Message
from recipes.data.formats.cells import Cell, is_blank, parsed, snake_case
from recipes.data.formats.columns import Cells, match_columns
from recipes.data.formats.tools import as_call, as_result, result_text

_ROLES = {
    name: role
    for role, names in {
        "system": "system developer",
        "user": "user human prompter",
        "assistant": "assistant gpt model bot chatbot ai chatgpt",
        "call": "function_call tool_call",
        "tool": "tool function observation observations tool_response function_response ipython",
    }.items()
    for name in names.split()
}
_ROLE = ("role", "from", "author", "speaker")
_CONTENT = ("content", "value", "text", "parts", "message")
_CALLS = ("tool_calls", "function_call")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_LOSS_FLAGS = ("weight", "loss_weight", "loss_scale", "loss", "train", "training", "trainable", "loss_mask", "masked")
_KEPT = ("name", "tool_call_id")
_KNOWN = {"images", *_ROLE, *_CONTENT, *_CALLS, *_REASONING, *_LOSS_FLAGS, *_KEPT}
_HARMLESS = {"id", "type", "timestamp", "language", "lang", "metadata", "index", "status", "phase"}
_PLAIN_ROLES = ("user", "assistant", "system")
_REPLYING = ("assistant", "call")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_IMAGE_PARTS = ("image", "image_url", "input_image", "image_path", "image_binary")
_IMAGE_SOURCES = ["image_url", "image", "url", "path", "base64", "source", "inline_data", "file_data", "value"]
_IMAGE_SOURCES += ["image_path", "binary", "content"]  # Oumi's
# The items of OpenAI's Responses that have no role.
_ITEM = re.compile(r"(?P<call>(function|custom_tool)_call)(?P<result>_output)?|reasoning")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|User|Assistant|System): ?")


def is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    keys = {str(key).strip().lower() for key in value}
    return not keys.isdisjoint(_ROLE) and not keys.isdisjoint((*_CONTENT, *_CALLS))


def is_known_message(value: Any) -> bool:
    return is_message(value) and any(str(item).lower() in _ROLES for item in value.values())


def holds_messages(value: Any) -> bool:
    """Whether a prompt or a reply is given as messages, rather than as text or data that happens to look like one."""
    if isinstance(value, str):
        items = _listed(stored) if (stored := parsed(value)) else []
        return bool(items) and all(
            (_is_labelled(item) and is_known_message(item)) or _item_kind(item) for item in items
        )
    return any(_is_labelled(item) or is_known_message(item) or _item_kind(item) for item in _listed(value))


def as_messages(cell: Cell) -> list[Message]:
    if isinstance(cell.value, str) and is_transcript(cell.value):
        return from_transcript(cell)
    cell = cell.decoded()
    if cell.at("messages").value is not None:
        return _beside_messages(cell) + as_messages(cell.at("messages"))
    items = cell.items()
    if items and all(isinstance(item.value, str) for item in items):
        cell.note("has no roles, so its texts are taken to be the user's and the assistant's in turn")
        return [{"role": _PLAIN_ROLES[index % 2], "content": item.text()} for index, item in enumerate(items)]
    messages: list[Message] = []
    for item in items:
        for message in _messages(item):
            _append(messages, message)
    return messages


def said_by(role: str, cell: Cell) -> list[Message]:
    """A prompt or a reply: messages, or else the content of one from `role`."""
    if holds_messages(cell.value):
        return as_messages(cell)
    return [{"role": role, "content": "" if cell.value == [] else cell.text()}]


def system_text(cell: Cell) -> str:
    """A system prompt in a column of its own, which some services give in parts."""
    if isinstance(cell.value, Mapping | list):
        content = cell if isinstance(cell.value, list) else cell.at(*_CONTENT)
        if content.value is None and cell.value:
            raise cell.broken("has no text", "Give the system prompt as text.")
        return _with_content({"role": "system"}, content)[-1]["content"]
    return cell.text()


def is_transcript(text: str) -> bool:
    return bool(_SPEAKER.match(text)) and "\n\nAssistant:" in text


def from_transcript(cell: Cell) -> list[Message]:
    """The turns of a `Human: ... Assistant: ...` transcript."""
    _, *parts = _SPEAKER.split(cell.text())
    return [{"role": _ROLES[who.lower()], "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)]


def _append(messages: list[Message], message: Message) -> None:
    """Some formats give a reply's thought, its text and each of its calls as items of their own."""
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else {}
    is_call, message = message["role"] == "call", message | {"role": message["role"].replace("call", "assistant")}
    is_only_thought = "reasoning_content" in last and not last["content"] and "tool_calls" not in last
    if is_only_thought and message["role"] == "assistant" and last.get("weight") == message.get("weight"):
        thoughts = (said["reasoning_content"] for said in (last, message) if "reasoning_content" in said)
        messages[-1] = message | {"reasoning_content": "\n\n".join(thoughts)}
    elif is_call and last and message.get("weight") in (None, last.get("weight")) and not _has_words(message):
        last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
    else:
        messages.append(message)


def _has_words(message: Message) -> bool:
    return bool(message["content"] or message.get("reasoning_content"))


def _item_kind(item: Any) -> re.Match[str] | None:
    is_typed = isinstance(item, Mapping) and "role" not in item and not item.keys().isdisjoint(("call_id", "summary"))
    return _ITEM.fullmatch(str(item.get("type"))) if is_typed else None


def _typed_item(cell: Cell, kind: re.Match[str]) -> list[Message]:
    if kind["result"]:
        return [as_result(cell)]
    if kind["call"]:
        return [{"role": "call", "content": "", "tool_calls": [as_call(cell)]}]
    parts = cell.at("content").items() or cell.at("summary").items()
    if not cell.at("content").items():
        cell.note("has reasoning that is encrypted or summarised, so only its summary is learnt", is_warning=True)
    thought = "\n\n".join(part.at("text").text() for part in parts)
    return [{"role": "assistant", "content": "", "reasoning_content": thought}] if thought.strip() else []


def _listed(value: Any) -> list[Any]:
    value = value.get("messages", [value]) if isinstance(value, Mapping) else value
    return list(value) if isinstance(value, list | tuple) else []


def _is_labelled(item: Any) -> bool:
    """As against an `author` or a `speaker`, which data has too."""
    return is_message(item) and any(str(key).lower() in ("role", "from") for key in item)


def _beside_messages(cell: Cell) -> list[Message]:
    """What else an object has that holds the messages."""
    for key, value in cell.value.items():
        if key not in ("messages", "system", "tools", "parallel_tool_calls", *_HARMLESS) and not is_blank(value):
            cell.note(f"has the key {key}, which is not used", is_warning=True)
    return [{"role": "system", "content": text}] if (text := system_text(cell.at("system"))).strip() else []


def _messages(cell: Cell) -> list[Message]:
    """An item of a conversation is one message, unless it is a whole exchange or holds the results of tools."""
    item = cell.value
    if type(item) is dict and len(item) == 2 and item.get("role") in _PLAIN_ROLES and type(item.get("content")) is str:
        return [{"role": item["role"], "content": cell.at("content").text()}]  # by far the commonest, so kept quick
    if isinstance(item, list | tuple) and len(item) == 2:
        return [{"role": role, "content": said.text()} for role, said in zip(_PLAIN_ROLES, cell.items(), strict=False)]
    if not isinstance(item, Mapping):
        raise cell.broken('is not a message such as {"role": "user", "content": "Hello"}')
    kind = _item_kind(item)
    if kind:
        return _typed_item(cell, kind)
    cell = cell.holding({snake_case(key): value for key, value in item.items()})
    if (speaker := cell.at(*_ROLE)).value is None:
        return _exchange(cell)
    role = _ROLES.get(str(speaker.value).strip().lower().replace("-", "_"))
    if role is None:
        raise cell.broken(f"has the role {speaker.value}", "Use system, user, assistant or tool.")
    if cell.value.keys().isdisjoint((*_CONTENT, *_CALLS, *_REASONING)):
        raise cell.broken("has no content")
    for key, value in cell.value.items():
        if key not in _KNOWN and not is_blank(value):
            cell.note(f"has messages with the key {key}, which is not used", is_warning=key not in _HARMLESS)

    message: Message = {"role": role} | {key: text for key in _KEPT if (text := cell.at(key).text())}
    if any(_turns_loss_off(cell.at(key), role) for key in _LOSS_FLAGS if key in cell.value) and role in _REPLYING:
        message["weight"] = 0
    if (reasoning := _with_content({"role": role}, cell.at(*_REASONING))[-1]["content"]).strip():
        message["reasoning_content"] = reasoning
    content = cell.at(*_CONTENT)
    calls = cell.at(*_CALLS).items()
    if role == "call" and not calls:
        calls, content = _calls_and_words(content)
    if calls or role == "call":
        message["tool_calls"] = list(map(as_call, calls))
    *results, message = _with_content(message, content)
    if (own := cell.at("images")).value:  # as Ollama has them
        images = [_image(role, one, one.value) for one in (own.items() if isinstance(own.value, list) else [own])]
        message |= {"content": IMAGE * len(images) + message["content"], "images": images + message.get("images", [])}
    return [*results, message]


def _calls_and_words(content: Cell) -> tuple[list[Cell], Cell]:
    """LLaMA-Factory lets a thought or some text stand beside the JSON of a call."""
    if not isinstance(content.value, str) or parsed(content.value) is not None:
        return content.items(), content.holding(None)
    thought, closer, rest = content.text().rpartition("</think>")
    tagged = _TAGGED_CALL.findall(rest)
    if tagged:
        thought, closer = thought + closer + _TAGGED_CALL.sub("", rest), ""
    calls = [call for text in tagged or [rest] for call in content.holding(text).items()]
    return calls, content.holding((thought + closer).strip())


def _exchange(cell: Cell) -> list[Message]:
    """A question with its answer in one object, such as {"input": ..., "output": ...}."""
    cells = Cells(cell.value, match_columns(cell.value, {}), cell.remarks)
    if "prompt" not in cells or "completion" not in cells:
        raise cell.broken("has no role", 'A message is such as {"role": "user", "content": "Hello"}.')
    said = {"system": cells["system"].text(), "user": cells["prompt"].text(), "assistant": cells["completion"].text()}
    for key in cell.value.keys() - cells.used:
        cell.note(f"has turns with the key {key}, which is not used", is_warning=key not in _HARMLESS)
    return [{"role": role, "content": text} for role, text in said.items() if text or role != "system"]


def _turns_loss_off(flag: Cell, role: str) -> bool:
    if flag.is_blank:
        return False
    weight = flag.number()
    if weight is None:
        raise flag.broken("is neither true, false nor a number")
    weight = float(not weight) if flag.path.endswith(".masked") else weight
    if weight not in (0, 1):
        flag.note("gives messages weights other than 0 and 1, which count as 1", is_warning=True)
    if weight and role not in _REPLYING:
        flag.note("asks for loss on messages that are not replies. Only dataset.train_on=all gives them any")
    return weight == 0


def _with_content(message: Message, content: Cell) -> list[Message]:
    """The message, after any results of tools that its parts hold."""
    parts = content.items() if isinstance(content.value, list | tuple | Mapping) else None
    if parts is None or not (content.path.endswith(".parts") or any(map(_is_part, parts))):
        text = result_text(content) if message["role"] == "tool" else "" if parts == [] else content.text()
        return [message | {"content": text}]
    texts, results = [], []
    for part in parts:
        kind = part.at("type").value
        if kind == "tool_call" and part.at("value").value:
            part = part.at("value")
        if (call := part if kind in ("tool_use", "tool_call") else part.at("tool_use", "function_call")).value:
            message["tool_calls"] = [*message.get("tool_calls", []), as_call(call)]
        elif (result := part if kind == "tool_result" else part.at("tool_result", "function_response")).value:
            results.append(as_result(result))
        elif (thought := _thought(part)).value is not None:
            message["reasoning_content"] = message.get("reasoning_content", "") + thought.text()
        elif isinstance(part.value, str) or (kind in _TEXT_PARTS and (kind or part.at("text").value is not None)):
            texts.append(
                (part if isinstance(part.value, str) else part.at("text", "value", "content", "refusal")).text()
            )
            if part.at(*_LOSS_FLAGS).value is not None:
                part.note("has loss flags on parts of messages. Only a whole message's flag counts", is_warning=True)
        elif _is_image(part):
            source = part.at(*_IMAGE_SOURCES)
            message["images"] = [
                *message.get("images", []),
                _image(message["role"], part, source.value or part.at("index").value),
            ]
            texts.append(IMAGE)
        else:
            raise part.broken(
                "is not text or an image", "Sound, video and documents cannot be trained on, so take it out."
            )
    return results if results and not texts else [*results, message | {"content": "".join(texts)}]


def _is_image(part: Cell) -> bool:
    kind = part.at("type").value
    if kind:
        return kind in _IMAGE_PARTS
    media_type = part.at("inline_data", "file_data").at("mime_type").value
    return str(media_type).startswith("image/") or part.at("image", "image_url").value is not None


def _image(role: str, cell: Cell, source: Any) -> Any:
    if role not in ("user", "tool"):
        raise cell.broken("is an image, which only a question or a tool's result can have")
    return source


def _is_part(part: Cell) -> bool:
    """As against the data that a tool or a reply gives in JSON."""
    keys = set(part.value) if isinstance(part.value, Mapping) else set()
    if isinstance(kind := part.at("type").value, str):
        return bool(re.search("text|tool_|think|reason|refusal|image|audio|video|file|document", kind))
    named = r"(tool|function)_?(use|call|result|response)|reasoning_?content|(inline|file)_?data|image|video"
    return ("text" in keys and keys <= {"text", "thought", "type"}) or any(
        re.fullmatch(named, str(key), re.IGNORECASE) for key in keys
    )


def _thought(part: Cell) -> Cell:
    if part.at("type").value in ("thinking", "reasoning") or part.at("thought").value is True:
        return part.at("thinking", "reasoning", "text", "value", "content")
    return part.at("reasoning_content").at("reasoning_text").at("text")
