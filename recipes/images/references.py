"""The reference that a row keeps of an image: which image it is, and where to read it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import xxhash

from recipes.core.errors import UserError
from recipes.core.rows import Row

# The column that holds a row's references. TRL would take a column named `images` and process it itself.
IMAGE_REFS = "image_refs"


class BadImage(UserError):
    """An image that cannot be found, read or used."""


@dataclass(frozen=True)
class Image:
    """A reference to an image. Two references to the same bytes are equal, wherever those bytes are stored."""

    digest: str  # of the encoded bytes
    width: int  # as a viewer shows it
    height: int
    name: str = field(compare=False)  # for messages and reports
    # The image is the whole of `file`, unless `span` or `row` says where in that file it is.
    file: str = field(default="", compare=False, repr=False)
    span: tuple[int, int] | None = field(default=None, compare=False, repr=False)  # the bytes that hold it in base64
    row: int | None = field(default=None, compare=False, repr=False)  # its row in a Parquet or Arrow file
    data: bytes | None = field(default=None, compare=False, repr=False)  # its bytes, until it has a location on disk


class PromptIds(tuple[int, ...]):
    """A prompt's token ids, with the images that some of the tokens stand for."""

    images: tuple[Image, ...]

    def __new__(cls, ids: Iterable[int], images: Iterable[Image] = ()) -> PromptIds:
        prompt = super().__new__(cls, ids)
        prompt.images = tuple(images)
        return prompt

    def __eq__(self, other: object) -> bool:
        """Return whether both the ids and the images are equal. A plain tuple counts as a prompt without images."""
        has_same_ids = super().__eq__(other) is True  # and not NotImplemented
        return has_same_ids and self.images == getattr(other, "images", ())

    def __ne__(self, other: object) -> bool:
        """Return the opposite of `==`. The inherited method would compare only the ids."""
        return not self == other

    def __hash__(self) -> int:
        return hash((*self, *self.images))


def digest_of_image(data: bytes) -> str:
    """Return the hash that identifies an image by its encoded bytes."""
    return xxhash.xxh3_128_hexdigest(data)


def images_of(row: Row) -> list[Image]:
    """Return the image references that a prepared row stores as JSON in its `IMAGE_REFS` column, if it has any."""
    return [Image(**fields) for fields in json.loads(row.get(IMAGE_REFS) or "[]")]


def images_of_prompts(prompts: Iterable[Sequence[int]]) -> list[Image]:
    """Return the images of all the prompts, in order. Only a prompt that is a `PromptIds` can have images."""
    images: list[Image] = []
    for prompt in prompts:
        images.extend(getattr(prompt, "images", ()))
    return images


def serialize_images(images: Sequence[Image]) -> str:
    """Return image references as the JSON text that the `IMAGE_REFS` column stores, or "" if there are none."""
    if not images:
        return ""
    references = []
    for image in images:
        references.append({name: value for name, value in vars(image).items() if value is not None})
    return json.dumps(references)
