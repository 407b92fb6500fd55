"""Read a message's content, which is either text or a list of parts: texts, images, thoughts, calls and results."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from recipes.data.examples import IMAGE, Message
from recipes.data.formats.cells import Cell
from recipes.data.formats.tools import read_call, read_result, result_text

# The keys with which datasets turn a message's loss on or off.
LOSS_FLAGS = ("weight", "loss_weight", "loss_scale", "loss", "train", "training", "trainable", "loss_mask", "masked")

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_IMAGE_TYPES = ("image", "image_url", "input_image", "image_path", "image_binary")
_IMAGE_SOURCE_KEYS = (
    "image_url",
    "image",
    "url",
    "path",
    "base64",
    "source",
    "inline_data",
    "file_data",
    "value",
    # Oumi's keys:
    "image_path",
    "binary",
    "content",
)
_PART_TYPE = re.compile("text|tool_|think|reason|refusal|image|audio|video|file|document")
_PART_KEY = re.compile(
    r"(tool|function)_?(use|call|result|response)|reasoning_?content|(inline|file)_?data|image|video", re.IGNORECASE
)


def with_content(message: Message, content: Cell) -> list[Message]:
    """Return `message` with its content filled in, preceded by a message for each tool result among the parts.

    If the parts hold results and no text or image, only the results are returned.
    """
    if isinstance(content.value, list | tuple | Mapping):
        parts = content.items()
        if content.path.endswith(".parts") or any(map(_is_part, parts)):
            return _with_parts(message, parts)
        if not parts and message["role"] != "tool":
            return [message | {"content": ""}]

    if message["role"] == "tool":
        return [message | {"content": result_text(content)}]
    return [message | {"content": content.text()}]


def check_role_may_have_images(role: str, image: Cell) -> None:
    """Raise `BrokenRow` for an image in a message that is neither the user's nor a tool's."""
    if role not in ("user", "tool"):
        raise image.error("is an image, which only a question or a tool's result can have")


def _with_parts(message: Message, parts: list[Cell]) -> list[Message]:
    """Add the calls, thoughts, texts and images among `parts` to `message`. Return any tool results, then the message.

    If there are results and no text or image, the message itself is left out.
    """
    texts = []
    results = []
    for part in parts:
        part_type = part.at("type").value
        if part_type == "tool_call" and part.at("value").value:
            part = part.at("value")

        call = _call_in(part, part_type)
        if call.value:
            message["tool_calls"] = [*message.get("tool_calls", []), read_call(call)]
            continue

        result = _result_in(part, part_type)
        if result.value:
            results.append(read_result(result))
            continue

        thought = _thought_in(part)
        if thought.value is not None:
            message["reasoning_content"] = message.get("reasoning_content", "") + thought.text()
        elif _is_text(part, part_type):
            texts.append(_read_text(part))
        else:
            message["images"] = [*message.get("images", []), _read_image(part, message["role"])]
            texts.append(IMAGE)

    if results and not texts:
        return results
    return [*results, message | {"content": "".join(texts)}]


def _is_part(item: Cell) -> bool:
    """Return whether an item is a part of a message, rather than data that a tool or a reply gives in JSON."""
    part_type = item.at("type").value
    if isinstance(part_type, str):
        return bool(_PART_TYPE.search(part_type))
    if not isinstance(item.value, Mapping):
        return False

    keys = set(item.value)
    if "text" in keys and keys <= {"text", "thought", "type"}:
        return True
    return any(_PART_KEY.fullmatch(str(key)) for key in keys)


def _call_in(part: Cell, part_type: Any) -> Cell:
    """Return the tool call that a part is or contains. The cell is blank if there is none."""
    if part_type in ("tool_use", "tool_call"):
        return part
    return part.at("tool_use", "function_call")


def _result_in(part: Cell, part_type: Any) -> Cell:
    """Return the tool result that a part is or contains. The cell is blank if there is none."""
    if part_type == "tool_result":
        return part
    return part.at("tool_result", "function_response")


def _thought_in(part: Cell) -> Cell:
    """Return the reasoning text that a part contains. The cell holds None if there is none."""
    if part.at("type").value in ("thinking", "reasoning") or part.at("thought").value is True:
        return part.at("thinking", "reasoning", "text", "value", "content")
    return part.at("reasoning_content").at("reasoning_text").at("text")


def _is_text(part: Cell, part_type: Any) -> bool:
    """Return whether a part is a bare string, has one of the text types, or has no type but a `text` key."""
    if isinstance(part.value, str):
        return True
    if part_type is None:
        return part.at("text").value is not None
    return part_type in _TEXT_TYPES


def _read_text(part: Cell) -> str:
    """Return the text of a text part, and warn if the part has a loss flag, which is ignored."""
    if isinstance(part.value, str):
        return part.text()

    text = part.at("text", "value", "content", "refusal").text()
    if part.at(*LOSS_FLAGS).value is not None:
        part.note("has loss flags on parts of messages. Only a whole message's flag counts", is_warning=True)
    return text


def _is_image(part: Cell) -> bool:
    """Return whether a part is an image, going by its type or else by its media type and keys."""
    part_type = part.at("type").value
    if part_type:
        return part_type in _IMAGE_TYPES
    media_type = part.at("inline_data", "file_data").at("mime_type").value
    return str(media_type).startswith("image/") or part.at("image", "image_url").value is not None


def _read_image(part: Cell, role: str) -> Any:
    """Return an image part's source, or else its index in the row's column of images, or else None.

    Raise `BrokenRow` if the part is no image, or if a message from `role` cannot have one.
    """
    if not _is_image(part):
        raise part.error("is not text or an image", "Sound, video and documents cannot be trained on, so take it out.")
    source = part.at(*_IMAGE_SOURCE_KEYS).value or part.at("index").value
    check_role_may_have_images(role, part)
    return source
