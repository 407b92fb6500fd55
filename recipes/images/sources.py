"""From what a row has for an image, such as a path, a data URL or bytes, to a reference that has been checked."""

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
from recipes.images.decoding import as_png, decode
from recipes.images.references import BadImage, Image, digest_of_image

MAX_BYTES = 100_000_000
_NAMED = re.compile(
    r"""\.(jpe?g|jfif|jp2|png|webp|gif|bmp|tiff?|avif|hei[cf]|p[gp]m)(\?\S*)?["'\] ]*\Z""", re.IGNORECASE
)
IN_BASE64 = r"\\?/9j\\?/|iVBORw0KGg|R0lGOD|UklGR"  # how JPEG, PNG, GIF and WebP begin; JSON may escape a slash
_EMBEDDED = re.compile(rf"data:[^,]{{0,100}};base64,|(?=(?:{IN_BASE64})[\w+/=\s]{{40}})")
_WEB = re.compile(r"https?://", re.IGNORECASE)
_FETCH_SECONDS, _LONGEST_NAME = 30, 2000
_IF_NONE = "If that column holds no images, add dataset.images=ignore."
Stamp = list[int] | None


@dataclass
class ImageReader:
    fetches: bool = False
    opens_files: bool = True
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of every file that was looked for
    root: str | None = None  # the folder that paths start from, if not that of the file which has the row

    @classmethod
    def of(cls, dataset: DatasetConfig) -> ImageReader:
        return cls(fetches=dataset.images == "fetch", root=dataset.image_root)

    def read(self, value: Any, data_file: str = "") -> Image:
        """Decodes all of it, so that damage shows now."""
        value = _innermost(value)
        data = embedded_bytes(value)
        if data is not None:
            return _checked(data, "the image in the row", file=data_file, data=data)
        if not isinstance(value, str):
            raise BadImage(f"its image is neither a path, a data URL nor bytes. {_IF_NONE}")
        if not self.opens_files:
            raise BadImage("an image must be sent as a data URL, as in data:image/png;base64,...")
        if _WEB.match(value := value.strip()):
            return _checked(data := self._fetched(value), value, data=data)
        path = self._found(value, Path(self.root) if self.root else Path(data_file).parent)
        try:
            _check_size(path.stat().st_size, value)
            return _checked(path.read_bytes(), value, file=str(path))
        except OSError as error:
            raise BadImage(f"the image {path} cannot be read: {error.strerror}.") from None

    def _found(self, named: str, folder: Path) -> Path:
        named = expand_home(named.removeprefix("file://"))
        paths = [(folder / spelling).absolute() for spelling in (named, named.replace("\\", "/"))]
        for path in paths:
            self.stamps[str(path)] = stamp_of(path)
            if os.path.isfile(path):  # noqa: PTH113 (Path.is_file fails on a name that is too long)
                return path
        fix = f"Paths start from {folder.absolute()}. {_other_root(named, folder.absolute())}"
        if re.search(r"\.\w+\s*[,;|]", named):
            fix = 'Give several as a JSON list: ["a.png", "b.png"]'
        raise BadImage(f"there is no image {str(paths[0])[:300]}. {fix if looks_like_an_image(named) else _IF_NONE}")

    def _fetched(self, url: str) -> bytes:
        from http.client import HTTPException
        from urllib.request import Request, urlopen

        if not self.fetches:
            raise BadImage(f"its image is on the web, at {url[:200]}. To download such, add dataset.images=fetch.")
        try:
            with urlopen(Request(url, headers={"User-Agent": "tunewright"}), timeout=_FETCH_SECONDS) as reply:
                return reply.read(MAX_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise BadImage(f"{url[:200]} cannot be fetched: {first_line(error)}.") from None


def _other_root(named: str, folder: Path) -> str:
    """Advise a `dataset.image_root`, with a folder near this one that has the image if there is any."""
    near = [*folder.parents[:2], Path.cwd(), *sorted(filter(Path.is_dir, folder.glob("*")))]
    root = next((one for one in near if stamp_of(one / named)), None)
    if root:
        return f"It is found with {shlex.quote(f'dataset.image_root={root}')}"
    return "dataset.image_root=DIR names another folder."


def embedded_bytes(value: Any) -> bytes | None:
    """None unless the value is the image itself."""
    if isinstance(value, bytes):
        return value
    if hasattr(value, "getexif"):  # one of Pillow's, in a table
        return as_png(value)
    if not (isinstance(value, str) and (opening := _EMBEDDED.match(value))):
        return None
    try:
        return base64.b64decode(value[opening.end() :] + "==")
    except ValueError:
        raise BadImage("its image is not valid base64. Encode it again.") from None


def looks_like_an_image(value: Any) -> bool:
    value = _innermost(value[0] if isinstance(value, list) and value else value)
    if isinstance(value, str):
        return bool(_EMBEDDED.match(value) or (len(value) < _LONGEST_NAME and _NAMED.search(value)))
    return isinstance(value, bytes) or hasattr(value, "getexif")


def stamp_of(path: Path | str) -> Stamp:
    """Changes whenever the file does, even if the time of its last change is put back."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _innermost(value: Any) -> Any:
    """Each library and service wraps it in its own way."""
    keys = ("bytes", "base64", "data", "url", "image_url", "source", "image", "path", "file_uri", "fileUri")
    while isinstance(value, Mapping):
        value = next((value[key] for key in keys if value.get(key) not in (None, "", b"")), None)
    return value


def _checked(content: bytes, name: str, **place: Any) -> Image:
    _check_size(len(content), name)
    return Image(digest_of_image(content), *decode(content, name).size, name, **place)


def _check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise BadImage(f"{name} has more than {MAX_BYTES:,} bytes. Scale it down.")
