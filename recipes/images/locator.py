"""Finds an image inside a data file, and reads any image from its place, so that none need be kept or copied."""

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

from recipes.images.decoding import decode, thumbnail
from recipes.images.references import BadImage, Image, digest_of_image
from recipes.images.sources import IN_BASE64, embedded_bytes
from recipes.system.arrow_files import open_arrow, open_parquet
from recipes.system.permissions import keep_as_private_as

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

LARGEST_ROW_GROUP = 128_000_000  # bytes; Parquet is read from the start of one, whichever of its rows is wanted
_BASE64 = re.compile(rf"(?:{IN_BASE64})[A-Za-z0-9+/=\\]+".encode())
_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARRO", b"\xff\xff\xff\xff"
_ROWS_AT_ONCE = 8


class ImageLocator:
    """Gives a place to each image that came as bytes. Those that cannot be read by themselves are copied."""

    def __init__(self, copies: Path, *, known_as: Path) -> None:
        """The folder of the copies is yet to get its name."""
        self._copies, self._known_as = copies, known_as
        self._index = functools.lru_cache(2)(lambda file: dict(_index(file)))
        self.copied = 0

    def placed(self, image: Image) -> Image:
        if image.data is None:
            return image
        if image.file and (place := self._index(image.file).get(image.digest)) is not None:
            return replace(image, data=None, **{"row" if isinstance(place, int) else "span": place})  # type: ignore[arg-type]
        if not (copy := self._copies / image.digest).exists():
            copy.write_bytes(image.data)
            self.copied += 1
        return replace(image, data=None, file=str(self._known_as / image.digest))


def pixels_of(image: Image) -> Pixels:
    return decode(bytes_of(image), image.name)


def bytes_of(image: Image) -> bytes:
    if image.data is not None:
        return image.data
    with suppress(OSError, ValueError):
        for data in _at_its_place(image):
            if digest_of_image(data) == image.digest:
                return data
    raise BadImage(f"{image.file} has changed or gone since its image was first read. Put it back.")


def pictured(image: Image) -> dict[str, Any]:
    """For a report, which is then kept as private as the image's file."""
    keep_as_private_as(map(Path, filter(None, [image.file])))
    return {"name": image.name, "width": image.width, "height": image.height, "thumbnail": thumbnail(pixels_of(image))}


def _at_its_place(image: Image) -> Iterator[bytes]:
    if image.row is not None:
        yield from _images_inside(_row_of(image.file, image.row))
        return
    with Path(image.file).open("rb") as file:
        start, end = image.span or (0, None)
        file.seek(start)
        yield file.read() if end is None else base64.b64decode(file.read(end - start) + b"==")


def _index(file: str) -> Iterator[tuple[str, int | tuple[int, int]]]:
    if _magic(file) in (_PARQUET, _ARROW_FILE, _ARROW_STREAM):
        for number, row in _rows_of(file):
            yield from ((digest_of_image(data), number) for data in _images_inside(row))
        return
    with Path(file).open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for found in _BASE64.finditer(content):
            with suppress(ValueError):
                yield digest_of_image(base64.b64decode(found[0] + b"==")), found.span()
            content.madvise(mmap.MADV_DONTNEED)  # or all that was read would count as this process's memory


def _rows_of(file: str) -> Iterator[tuple[int, Any]]:
    import pyarrow

    if _magic(file) != _PARQUET:
        with pyarrow.OSFile(file) as stream:
            batches = (part for batch in _arrow_batches(file, stream) for part in _in_parts(batch))
            yield from enumerate(row for batch in batches for row in batch.to_pylist())
        return
    table, first = open_parquet(file), 0
    for group in range(table.num_row_groups):
        facts = table.metadata.row_group(group)
        if facts.total_byte_size <= LARGEST_ROW_GROUP:
            batches = table.iter_batches(_ROWS_AT_ONCE, [group], use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), first)
        first += facts.num_rows


def _row_of(file: str, number: int) -> Any:
    import pyarrow

    if _magic(file) == _PARQUET:
        table, group = open_parquet(file), 0
        while group + 1 < table.num_row_groups and number >= (rows := table.metadata.row_group(group).num_rows):
            group, number = group + 1, number - rows
        batches = table.iter_batches(_ROWS_AT_ONCE, [group], use_threads=False)
    else:
        batches = _arrow_batches(file, pyarrow.memory_map(file))  # which reads only the batches' headers
    for batch in batches:
        if number < len(batch):
            return batch.slice(number, 1).to_pylist()
        number -= len(batch)
    return None


def _arrow_batches(file: str, stream: Any) -> Iterator[Any]:
    return open_arrow(stream, is_stream=_magic(file) == _ARROW_STREAM)[1]


def _in_parts(batch: Any) -> Iterator[Any]:
    return (batch.slice(start, _ROWS_AT_ONCE) for start in range(0, len(batch), _ROWS_AT_ONCE))


def _images_inside(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _images_inside(inner)
        return
    with suppress(BadImage):  # which has broken its own row
        yield from filter(None, [embedded_bytes(value)])


def _magic(file: str) -> bytes:
    with Path(file).open("rb") as opened:
        return opened.read(4)
