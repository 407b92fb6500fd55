"""Turns what a row has for an image, such as a path, a data URL or bytes, into a checked reference."""

from __future__ import annotations

import base64
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recipes.core.config import DatasetConfig, expand_home
from recipes.core.errors import first_line
from recipes.images.decoding import decode, encode_png
from recipes.images.references import BadImage, Image, digest_of_image

# A file's size and the times of its last changes, or None for a file that does not exist.
Stamp = list[int] | None

MAX_BYTES = 100_000_000
# How JPEG, PNG, GIF and WebP files begin in base64. JSON may escape a slash.
BASE64_IMAGE_START = r"\\?/9j\\?/|iVBORw0KGg|R0lGOD|UklGR"
# Matches what precedes an image's base64 text: the header of a data URL, or nothing at all.
_BASE64_PREFIX = re.compile(rf"data:[^,]{{0,100}};base64,|(?=(?:{BASE64_IMAGE_START})[\w+/=\s]{{40}})")
# The suffix may be followed by a URL's query, or by the end of a list that is written as text.
_IMAGE_SUFFIX = re.compile(
    r"""\.(jpe?g|jfif|jp2|png|webp|gif|bmp|tiff?|avif|hei[cf]|p[gp]m)(\?\S*)?["'\] ]*\Z""", re.IGNORECASE
)
_WEB_URL = re.compile(r"https?://", re.IGNORECASE)
# The keys under which libraries and services put an image inside an object, in order of preference.
_WRAPPER_KEYS = ("bytes", "base64", "data", "url", "image_url", "source", "image", "path", "file_uri", "fileUri")
_DOWNLOAD_TIMEOUT_SECONDS = 30
_MAX_PATH_LENGTH = 2000
_IGNORE_ADVICE = "If that column holds no images, add dataset.images=ignore."


@dataclass
class ImageReader:
    """Reads the images that rows name or hold, and returns a reference to each."""

    fetches: bool = False  # whether it may download images from the web
    opens_files: bool = True  # if False, it takes only images that are embedded in the row
    stamps: dict[str, Stamp] = field(default_factory=dict)  # by path, of every file that was looked for
    root: str | None = None  # the folder that paths start from; by default, the folder of the row's data file

    @classmethod
    def of(cls, dataset: DatasetConfig) -> ImageReader:
        """Return a reader that follows the settings `dataset.images` and `dataset.image_root`."""
        return cls(fetches=dataset.images == "fetch", root=dataset.image_root)

    def read(self, value: Any, data_file: str = "") -> Image:
        """Return a reference to the image that `value` holds or names. `data_file` is the file that has the row.

        The whole image is decoded, so that damage raises `BadImage` now and not during training.
        """
        value = _unwrap(value)
        data = embedded_bytes(value)
        if data is not None:
            return _checked_reference(data, "the image in the row", file=data_file, keep_bytes=True)
        if not isinstance(value, str):
            raise BadImage(f"its image is neither a path, a data URL nor bytes. {_IGNORE_ADVICE}")
        if not self.opens_files:
            raise BadImage("an image must be sent as a data URL, as in data:image/png;base64,...")

        name = value.strip()
        if _WEB_URL.match(name):
            return _checked_reference(self._download(name), name, file="", keep_bytes=True)

        folder = Path(self.root) if self.root else Path(data_file).parent
        path = self._find_file(name, folder)
        try:
            _check_size(path.stat().st_size, name)
            return _checked_reference(path.read_bytes(), name, file=str(path), keep_bytes=False)
        except OSError as error:
            raise BadImage(f"the image {path} cannot be read: {error.strerror}.") from None

    def _find_file(self, name: str, folder: Path) -> Path:
        """Return the absolute path of the image file `name` in `folder`, or raise `BadImage` with advice.

        The name is also tried with Windows' backslashes turned into slashes. Each path tried is recorded in `stamps`.
        """
        name = expand_home(name.removeprefix("file://"))
        paths = [(folder / spelling).absolute() for spelling in (name, name.replace("\\", "/"))]
        for path in paths:
            self.stamps[str(path)] = stamp_of(path)
            if os.path.isfile(path):  # noqa: PTH113 (Path.is_file fails on a name that is too long)
                return path
        raise BadImage(f"there is no image {str(paths[0])[:300]}. {_missing_image_advice(name, folder.absolute())}")

    def _download(self, url: str) -> bytes:
        """Return the bytes at a URL, up to one more than `MAX_BYTES`. Raise `BadImage` unless downloads are allowed."""
        from http.client import HTTPException
        from urllib.request import Request, urlopen

        if not self.fetches:
            raise BadImage(f"its image is on the web, at {url[:200]}. To download images, add dataset.images=fetch.")
        try:
            request = Request(url, headers={"User-Agent": "tunewright"})
            with urlopen(request, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as reply:
                return reply.read(MAX_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise BadImage(f"{url[:200]} cannot be fetched: {first_line(error)}.") from None


def embedded_bytes(value: Any) -> bytes | None:
    """Return the encoded image if `value` is bytes, a Pillow image, a data URL or base64 text. Otherwise None."""
    if isinstance(value, bytes):
        return value
    if hasattr(value, "getexif"):  # a Pillow image, from a table in memory
        return encode_png(value)
    if not isinstance(value, str):
        return None

    prefix = _BASE64_PREFIX.match(value)
    if prefix is None:
        return None
    try:
        return base64.b64decode(value[prefix.end() :] + "==")  # in case the padding was left out
    except ValueError:
        raise BadImage("its image is not valid base64. Encode it again.") from None


def looks_like_an_image(value: Any) -> bool:
    """Return whether a cell, or the first item of a list, holds an image or a path or URL with an image's suffix."""
    if isinstance(value, list) and value:
        value = value[0]
    value = _unwrap(value)

    if not isinstance(value, str):
        return isinstance(value, bytes) or hasattr(value, "getexif")  # which a Pillow image has
    if _BASE64_PREFIX.match(value):
        return True
    return len(value) < _MAX_PATH_LENGTH and bool(_IMAGE_SUFFIX.search(value))


def stamp_of(path: Path | str) -> Stamp:
    """Return a value that changes whenever a file does, even if its modification time is put back. None if missing."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _missing_image_advice(name: str, folder: Path) -> str:
    """Return what to tell a user whose image `name` is not in `folder`.

    If a nearby folder has the image, the advice is the `dataset.image_root` that finds it.
    """
    if not looks_like_an_image(name):
        return _IGNORE_ADVICE
    if re.search(r"\.\w+\s*[,;|]", name):  # as in "a.png, b.png"
        return 'Give several as a JSON list: ["a.png", "b.png"]'

    subfolders = sorted(path for path in folder.glob("*") if path.is_dir())
    for root in (*folder.parents[:2], Path.cwd(), *subfolders):
        if stamp_of(root / name) is not None:
            setting = shlex.quote(f"dataset.image_root={root}")
            return f"Paths start from {folder}. It is found with {setting}"
    return f"Paths start from {folder}. dataset.image_root=DIR names another folder."


def _unwrap(value: Any) -> Any:
    """Return the path, URL or bytes inside objects such as {"image_url": {"url": ...}}, or None if they hold none.

    Each library and service wraps an image in its own way. A value that is no mapping is returned as it is.
    """
    while isinstance(value, Mapping):
        filled_keys = (key for key in _WRAPPER_KEYS if value.get(key) not in (None, "", b""))
        key = next(filled_keys, None)
        if key is None:
            return None
        value = value[key]
    return value


def _checked_reference(data: bytes, name: str, *, file: str, keep_bytes: bool) -> Image:
    """Decode an image to check it and to learn its size, and return its reference.

    `keep_bytes` is for an image that is no file of its own. Its bytes stay in the reference until it is located.
    """
    _check_size(len(data), name)
    width, height = decode(data, name).size
    if keep_bytes:
        return Image(digest_of_image(data), width, height, name, file=file, data=data)
    return Image(digest_of_image(data), width, height, name, file=file)


def _check_size(byte_count: int, name: str) -> None:
    """Raise `BadImage` if the image called `name` has too many bytes."""
    if byte_count > MAX_BYTES:
        raise BadImage(f"{name} has more than {MAX_BYTES:,} bytes. Scale it down.")
