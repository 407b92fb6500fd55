"""Finds where an image lies inside its data file and reads it back from there, so that few need to be copied."""

from __future__ import annotations

import base64
import functools
import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes.images.decoding import decode, thumbnail_url
from recipes.images.references import BadImage, Image, digest_of_image
from recipes.images.sources import BASE64_IMAGE_START, embedded_bytes
from recipes.system.arrow_files import open_arrow, open_parquet
from recipes.system.permissions import keep_as_private_as

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

# Where an image is in a data file: the number of its row in Parquet or Arrow, or else the span of its base64 text.
Location = int | tuple[int, int]

LARGEST_ROW_GROUP = 128_000_000  # bytes; to get any row of a Parquet file, its group is read from the start
_BASE64_IMAGE = re.compile(rf"(?:{BASE64_IMAGE_START})[A-Za-z0-9+/=\\]+".encode())
# The first four bytes of each kind of file.
_PARQUET_MAGIC = b"PAR1"
_ARROW_FILE_MAGIC = b"ARRO"
_ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"
_BATCH_ROWS = 8


class ImageLocator:
    """Replaces the bytes of images with a location on disk from which they can be read again.

    An image that cannot be read on its own from its data file, such as one in a compressed file, is copied.
    """

    def __init__(self, copy_folder: Path, *, known_as: Path) -> None:
        """Write copies into `copy_folder`. References point to `known_as`, the name that this folder gets later."""
        self._copy_folder = copy_folder
        self._final_folder = known_as
        self._locations_in = functools.lru_cache(2)(_index_images)
        self.copied = 0  # how many images have been copied

    def locate(self, image: Image) -> Image:
        """Return the image's reference without its bytes, pointing into its data file or else to a copy made now."""
        if image.data is None:
            return image

        if image.file:
            location = self._locations_in(image.file).get(image.digest)
            if isinstance(location, int):
                return replace(image, data=None, row=location)
            if location is not None:
                return replace(image, data=None, span=location)

        copy = self._copy_folder / image.digest
        if not copy.exists():
            copy.write_bytes(image.data)
            self.copied += 1
        return replace(image, data=None, file=str(self._final_folder / image.digest))


def pixels_of(image: Image) -> Pixels:
    """Read the image that a reference points to, and return it decoded to RGB."""
    return decode(bytes_of(image), image.name)


def bytes_of(image: Image) -> bytes:
    """Return the encoded bytes of the image that a reference points to. Raise `BadImage` if they changed or went."""
    if image.data is not None:
        return image.data
    with suppress(OSError, ValueError):
        for data in _read_candidates(image):
            if digest_of_image(data) == image.digest:
                return data
    raise BadImage(f"{image.file} has changed or gone since its image was first read. Put it back.")


def image_for_report(image: Image) -> dict[str, Any]:
    """Return an image's name, size and thumbnail, for a report.

    The report will show the image, so files that are written from now on are kept as private as the image's file.
    """
    if image.file:
        keep_as_private_as([Path(image.file)])
    thumbnail = thumbnail_url(pixels_of(image))
    return {"name": image.name, "width": image.width, "height": image.height, "thumbnail": thumbnail}


def _read_candidates(image: Image) -> Iterator[bytes]:
    """Yield the bytes of each image at a reference's location: a row may hold several, a span or a file only one."""
    if image.row is not None:
        yield from _images_inside(_read_row(image.file, image.row))
    elif image.span:
        start, end = image.span
        with Path(image.file).open("rb") as file:
            file.seek(start)
            encoded = file.read(end - start)
        yield base64.b64decode(encoded + b"==")
    else:
        yield Path(image.file).read_bytes()


def _index_images(file: str) -> dict[str, Location]:
    """Scan a data file, and return the location of each image that is embedded in it, by the image's digest."""
    magic = _read_magic(file)
    if magic == _PARQUET_MAGIC:
        numbered_rows = _parquet_rows(file)
    elif magic in (_ARROW_FILE_MAGIC, _ARROW_STREAM_MAGIC):
        numbered_rows = enumerate(_arrow_rows(file))
    else:
        return _index_base64_images(file)

    locations: dict[str, Location] = {}
    for number, row in numbered_rows:
        for data in _images_inside(row):
            locations[digest_of_image(data)] = number
    return locations


def _index_base64_images(file: str) -> dict[str, Location]:
    """Return the byte span of each image that is written in base64 in a text file, by the image's digest."""
    locations: dict[str, Location] = {}
    with Path(file).open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for match in _BASE64_IMAGE.finditer(content):
            with suppress(ValueError):
                data = base64.b64decode(match[0] + b"==")
                locations[digest_of_image(data)] = match.span()
            content.madvise(mmap.MADV_DONTNEED)  # or all that was read would count as this process's memory
    return locations


def _parquet_rows(file: str) -> Iterator[tuple[int, Any]]:
    """Yield a Parquet file's rows with their numbers from 0, but skip row groups too large to read a row back from."""
    table = open_parquet(file)
    group_start = 0
    for group in range(table.num_row_groups):
        metadata = table.metadata.row_group(group)
        if metadata.total_byte_size <= LARGEST_ROW_GROUP:
            number = group_start
            for batch in table.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                yield from enumerate(batch.to_pylist(), number)
                number += len(batch)
        group_start += metadata.num_rows


def _arrow_rows(file: str) -> Iterator[Any]:
    """Yield an Arrow file's rows as dicts, converting only a few at a time."""
    import pyarrow

    with pyarrow.OSFile(file) as stream:
        for batch in _arrow_batches(file, stream):
            for start in range(0, len(batch), _BATCH_ROWS):
                yield from batch.slice(start, _BATCH_ROWS).to_pylist()


def _read_row(file: str, number: int) -> list[Any]:
    """Return a list with the row `number` (from 0) of a Parquet or Arrow file, or [] if the file has no such row."""
    import pyarrow

    rows_to_skip = number
    if _read_magic(file) == _PARQUET_MAGIC:
        table = open_parquet(file)
        group = 0
        while group + 1 < table.num_row_groups:
            rows_in_group = table.metadata.row_group(group).num_rows
            if rows_to_skip < rows_in_group:
                break
            rows_to_skip -= rows_in_group
            group += 1
        batches = table.iter_batches(_BATCH_ROWS, [group], use_threads=False)
    else:
        batches = _arrow_batches(file, pyarrow.memory_map(file))  # so that skipping a batch reads only its header

    for batch in batches:
        if rows_to_skip < len(batch):
            return batch.slice(rows_to_skip, 1).to_pylist()
        rows_to_skip -= len(batch)
    return []


def _arrow_batches(file: str, stream: Any) -> Iterator[Any]:
    """Return the record batches of an Arrow file that is open as `stream`, in either of Arrow's two formats."""
    _, batches = open_arrow(stream, is_stream=_read_magic(file) == _ARROW_STREAM_MAGIC)
    return batches


def _images_inside(value: Any) -> Iterator[bytes]:
    """Yield the bytes of every image that is embedded in a value, at any depth of its dicts and lists."""
    if isinstance(value, dict):
        for item in value.values():
            yield from _images_inside(item)
    elif isinstance(value, list):
        for item in value:
            yield from _images_inside(item)
    else:
        with suppress(BadImage):  # the row with that image is reported as broken elsewhere
            data = embedded_bytes(value)
            if data:
                yield data


def _read_magic(file: str) -> bytes:
    """Return a file's first four bytes, which tell Parquet and Arrow from other kinds."""
    with Path(file).open("rb") as opened:
        return opened.read(4)
