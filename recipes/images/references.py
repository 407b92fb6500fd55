"""What a row keeps of an image: what it is, and where to read it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import xxhash

from recipes.core.errors import UserError
from recipes.core.rows import Row

IMAGE_REFS = "image_refs"  # a column. TRL would take one named `images` for its own to process


class BadImage(UserError):
    """An image that cannot be had or used."""


@dataclass(frozen=True)
class Image:
    """Two with the same bytes are equal, wherever they are."""

    digest: str
    width: int  # as a viewer shows it
    height: int
    name: str = field(compare=False)  # for people
    # It is the whole of this file, unless it is some bytes of it in base64, or is in one of its rows.
    file: str = field(default="", compare=False, repr=False)
    span: tuple[int, int] | None = field(default=None, compare=False, repr=False)
    row: int | None = field(default=None, compare=False, repr=False)
    data: bytes | None = field(default=None, compare=False, repr=False)  # until it has a place


class PromptIds(tuple[int, ...]):
    """A prompt's tokens, and the images that some of them stand for."""

    images: tuple[Image, ...]

    def __new__(cls, ids: Iterable[int], images: Iterable[Image] = ()) -> PromptIds:
        prompt = super().__new__(cls, ids)
        prompt.images = tuple(images)
        return prompt

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and self.images == getattr(other, "images", ())

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((*self, *self.images))


def digest_of_image(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def images_of(row: Row) -> list[Image]:
    return [Image(**fields) for fields in json.loads(row.get(IMAGE_REFS) or "[]")]


def images_among(prompts: Iterable[Sequence[int]]) -> list[Image]:
    return [image for prompt in prompts for image in getattr(prompt, "images", ())]


def as_cell(images: Sequence[Image]) -> str:
    """For the column `IMAGE_REFS`."""
    fields = [{name: value for name, value in vars(image).items() if value is not None} for image in images]
    return json.dumps(fields) if images else ""
