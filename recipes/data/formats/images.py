"""Put the images of a row's column into its messages: at the markers, or else before the first question.

Until then, an entry in a message's `images` may be a placeholder. None stands for the column's next image, and a
number for the column's image at that index.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from recipes.data.examples import IMAGE, AnExample, BrokenRow, Message, messages_of, with_messages
from recipes.data.formats.cells import Cell, is_blank, parse_list_or_object
from recipes.data.formats.column_templates import IMAGE_MARKER
from recipes.data.formats.columns import FIELDS, Cells, plain_name
from recipes.images.sources import looks_like_an_image

IGNORE_IMAGES_HINT = "dataset.images=ignore passes over such a column, and takes the text alone."
_MAY_HOLD_IMAGES = {"filename", "filenames", "img", "picture", "photo", "screenshot"}
# LLaVA separates its marker from the question by a line break, which is no part of the question.
_IMAGE_POSITION = re.compile(rf"{IMAGE}|\n{IMAGE_MARKER}\Z|{IMAGE_MARKER}\n?")
_RECORDING = re.compile(
    r"""\.(wav|mp3|flac|ogg|opus|m4a|mp4|avi|mov|mkv|webm)['"]?\W*$|['"](bytes|array)['"]:""", re.IGNORECASE
)


def find_image_column(row: Mapping[Any, Any]) -> Any:
    """Return the first column with an ambiguous name, such as `filename`, that holds an image in this row, or None."""
    for name in possible_image_columns(tuple(row)):
        if looks_like_an_image(row[name]):
            return name
    return None


@functools.lru_cache(1024)
def possible_image_columns(names: tuple[Any, ...]) -> list[Any]:
    """Return the names, such as `filename` or `photo`, of the columns that may or may not hold images."""
    return [name for name in names if plain_name(name) in _MAY_HOLD_IMAGES]


def with_images(example: AnExample, cells: Cells, *, ignore_column: bool) -> AnExample:
    """Return the example with the images of its row's column placed in its messages.

    Raise `BrokenRow` for sound or video, or if the text marks another number of images than the column has.
    `ignore_column` is `dataset.images=ignore`, under which the example must have no images of its own.
    """
    messages = messages_of(example)
    has_image_parts = any("images" in message for message in messages)
    if ignore_column:
        if has_image_parts:
            raise BrokenRow("a message has an image, and dataset.images=ignore passes over only a column of them.")
        return example

    if "recordings" in cells:
        _refuse_recording(cells.peek("recordings"))
    if not (has_image_parts or "images" in cells or any(map(_has_marker_at_an_end, messages))):
        return example

    messages = _place_images(messages, cells)
    if not messages:
        return example
    return with_messages(example, messages)


def notes_on_ignored_images(columns: Iterable[str]) -> list[str]:
    """Return a note for each image column among `columns`, for a command that inherits `dataset.images=ignore`."""
    names = [name for name in columns if plain_name(name) in map(plain_name, FIELDS["images"])]
    return [f"the column {name} is passed over, as in training. dataset.images=auto takes its images" for name in names]


def _refuse_recording(cell: Cell) -> None:
    """Raise `BrokenRow` if a cell holds sound or video, as a file's name or as data."""
    if _RECORDING.search(str(cell.value)[:1000]):
        raise cell.error("has sound or video, which cannot be trained on", IGNORE_IMAGES_HINT)


def _has_marker_at_an_end(message: Message) -> bool:
    """Return whether a user's message begins or ends with `<image>`.

    Anywhere else in a row without images, that text is more likely XML.
    """
    text = message["content"]
    return message["role"] == "user" and (text.startswith(IMAGE_MARKER) or text.endswith(IMAGE_MARKER))


def _place_images(messages: list[Message], cells: Cells) -> list[Message]:
    """Return the messages with the row's images at their markers, or before the first question if none is marked."""
    column_images = _images_in_cell(cells["images"].value)
    messages = [_with_placeholders(message) for message in messages]
    entries = [entry for message in messages for entry in message.get("images", ())]
    if column_images == entries:  # the messages' parts repeat the column
        column_images = []

    if column_images and not entries:
        _mark_first_question(messages, len(column_images), cells["images"])
    else:
        _check_placeholders(entries, len(column_images), has_column="images" in cells)
    return _fill_placeholders(messages, column_images)


def _images_in_cell(value: Any) -> list[Any]:
    """Return the images in a cell that holds one image, a list, or the text of a list. Blank items are left out."""
    if isinstance(value, str):
        if value.strip() == "[]":
            return []
        value = parse_list_or_object(value) or value
    if not isinstance(value, list | tuple):
        value = [value]
    return [image for image in value if not is_blank(image)]


def _with_placeholders(message: Message) -> Message:
    """Return the message with each `<image>` marker turned into `IMAGE`, and a placeholder for it in `images`.

    The message's own images keep their places. In a reply, a marker is only text.
    """
    if message["role"] == "assistant":
        return message

    own_images = iter(message.get("images", ()))
    images = []
    for mark in _IMAGE_POSITION.findall(message["content"]):
        if mark == IMAGE:
            images.append(next(own_images, None))
        else:
            images.append(None)
    if not images:
        return message
    return message | {"content": _IMAGE_POSITION.sub(IMAGE, message["content"]), "images": images}


def _is_placeholder(entry: Any) -> bool:
    """Return whether an entry in a message's `images` refers to the row's column: None for its next, or an index."""
    return entry is None or type(entry) is int


def _mark_first_question(messages: list[Message], count: int, column: Cell) -> None:
    """Put `count` image placeholders before the text of the user's first message. The list is changed in place."""
    for index, message in enumerate(messages):
        if message["role"] == "user":
            messages[index] = message | {"content": IMAGE * count + message["content"], "images": [None] * count}
            return
    raise column.error("has an image, but the row has no question to put it in", IGNORE_IMAGES_HINT)


def _check_placeholders(entries: list[Any], in_column: int, *, has_column: bool) -> None:
    """Raise `BrokenRow` unless the entries have one placeholder for each image in the column, and no index past it."""
    placeholders = sum(map(_is_placeholder, entries))
    has_index_out_of_range = any(type(entry) is int and entry >= placeholders for entry in entries)
    if placeholders == in_column and not has_index_out_of_range:
        return

    marked = f"{placeholders} image"
    if placeholders != 1:
        marked += "s"
    fix = "Mend the row." if has_column else "Name their column: dataset.columns.images=YOURS."
    raise BrokenRow(f"its text marks {marked}, but it has {in_column} in a column. {fix} {IGNORE_IMAGES_HINT}")


def _fill_placeholders(messages: list[Message], column_images: list[Any]) -> list[Message]:
    """Return the messages with each placeholder in their `images` replaced by the column's image."""
    filled = []
    placeholders_seen = 0
    for message in messages:
        if "images" not in message:
            filled.append(message)
            continue

        images = []
        for entry in message["images"]:
            if _is_placeholder(entry):
                index = placeholders_seen if entry is None else entry
                images.append(column_images[index])
                placeholders_seen += 1
            else:
                images.append(entry)
        filled.append(message | {"images": images})
    return filled
