"""Puts the images of a row's column into its messages: at the markers, or else before the first question."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from recipes.data.examples import IMAGE, AnExample, BrokenRow, Message, asked_in, with_asked
from recipes.data.formats.cells import is_blank, parsed
from recipes.data.formats.column_templates import IMAGE_MARKER
from recipes.data.formats.columns import FIELDS, Cells, plain_name
from recipes.images.sources import looks_like_an_image

IF_TEXT_ALONE = "dataset.images=ignore passes over such a column, and takes the text alone."
_MAY_HOLD_IMAGES = {"filename", "filenames", "img", "picture", "photo", "screenshot"}
# LLaVA parts it from the question by a line break, which is no part of that.
_MARKED = re.compile(rf"{IMAGE}|\n{IMAGE_MARKER}\Z|{IMAGE_MARKER}\n?")
_RECORDING = re.compile(
    r"""\.(wav|mp3|flac|ogg|opus|m4a|mp4|avi|mov|mkv|webm)['"]?\W*$|['"](bytes|array)['"]:""", re.IGNORECASE
)


def image_column(row: Mapping[Any, Any]) -> Any:
    """One whose name leaves open what it holds, if that is an image."""
    return next((name for name in doubtful_columns(tuple(row)) if looks_like_an_image(row[name])), None)


@functools.lru_cache(1024)
def doubtful_columns(names: tuple[Any, ...]) -> list[Any]:
    return [name for name in names if plain_name(name) in _MAY_HOLD_IMAGES]


def with_images(example: AnExample, cells: Cells, *, ignores: bool) -> AnExample:
    messages = asked_in(example)
    has_parts = any("images" in message for message in messages)
    if ignores:
        if has_parts:
            raise BrokenRow("a message has an image, and dataset.images=ignore passes over only a column of them.")
        return example
    if "recordings" in cells and _RECORDING.search(str((cell := cells.peek("recordings")).value)[:1000]):
        raise cell.broken("has sound or video, which cannot be trained on", IF_TEXT_ALONE)
    if not (has_parts or "images" in cells or any(map(_has_marker_at_an_end, messages))):
        return example

    listed = _listed(cells["images"].value)
    messages = [_marked(message) if message["role"] != "assistant" else message for message in messages]
    own = [image for message in messages for image in message.get("images", ())]
    places = sum(map(_is_awaited, own))
    listed = [] if listed == own else listed  # the parts repeat the column
    if listed and not own:
        if (first := next((at for at, message in enumerate(messages) if message["role"] == "user"), None)) is None:
            raise cells["images"].broken("has an image, but the row has no question to put it in", IF_TEXT_ALONE)
        asking, places = messages[first], len(listed)
        messages[first] = asking | {"content": IMAGE * places + asking["content"], "images": [None] * places}
    if places != len(listed) or any(type(image) is int and image >= places for image in own):
        fix = "Mend the row." if "images" in cells else "Name their column: dataset.columns.images=YOURS."
        marked = f"{places} image{'s' * (places != 1)}"
        raise BrokenRow(f"its text marks {marked}, but it has {len(listed)} in a column. {fix} {IF_TEXT_ALONE}")
    in_turn = iter(range(places))
    return with_asked(example, [_filled(message, listed, in_turn) for message in messages]) if messages else example


def passed_over(columns: Iterable[str]) -> list[str]:
    """The note for a command that inherits `dataset.images=ignore`."""
    names = [name for name in columns if plain_name(name) in map(plain_name, FIELDS["images"])]
    return [f"the column {name} is passed over, as in training. dataset.images=auto takes its images" for name in names]


def _is_awaited(image: Any) -> bool:
    """None stands for the column's next image, and a number for the one at that index."""
    return image is None or type(image) is int


def _has_marker_at_an_end(message: Message) -> bool:
    """Elsewhere, in a row without images, it is more likely XML."""
    text = message["content"]
    return message["role"] == "user" and (text.startswith(IMAGE_MARKER) or text.endswith(IMAGE_MARKER))


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):
        value = [] if value.strip() == "[]" else parsed(value) or value
    return [one for one in (value if isinstance(value, list | tuple) else [value]) if not is_blank(one)]


def _marked(message: Message) -> Message:
    own = iter(message.get("images", ()))
    images = [next(own, None) if mark == IMAGE else None for mark in _MARKED.findall(message["content"])]
    return message | {"content": _MARKED.sub(IMAGE, message["content"]), "images": images} if images else message


def _filled(message: Message, listed: list[Any], in_turn: Iterator[int]) -> Message:
    def found(image: Any) -> Any:
        if not _is_awaited(image):
            return image
        following = next(in_turn)
        return listed[following if image is None else image]

    return message | {"images": list(map(found, message["images"]))} if "images" in message else message
