"""One file as bytes or as text, whatever it was compressed with and however it is encoded."""

from __future__ import annotations

import bz2
import codecs
import functools
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from recipes.core.config import DatasetConfig
from recipes.core.errors import UserError
from recipes.data.examples import Remark, Remarks
from recipes.data.formats.detection import is_known_shape
from recipes.data.limits import MAX_CHARACTERS

# A row's place in its file, such as "line 3", with the row, or with the BrokenRow that says what is wrong there.
Records = Iterator[tuple[str, Any]]

COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_HEAD_BYTES = _BLOCK = 1 << 20
_BLANK = ' \t\n\v\f\xa0\ufeff\x00\x1a,;|"'  # with all that a table's empty rows are made of
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_ENCODINGS += [f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))] + ["gb18030", "big5", "euc-jp", "koi8-r"]
# What follows a beginning in ASCII may not be. And chardet names no encoding for text with control characters.
_AS_UTF8: dict[str | None, str] = {"ascii": "utf-8", None: "utf-8"}


def _zstandard(raw: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))


_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": _zstandard,
}


class DataFile:
    def __init__(
        self,
        path: Path,
        config: DatasetConfig,
        remarks: Remarks,
        *,
        held_out: bool = False,
        keeps_every_row: bool = False,
    ) -> None:
        """A file that `keeps_every_row` gives its empty and hidden ones too."""
        self.path, self.config, self.held_out, self.keeps_every_row = path, config, held_out, keeps_every_row
        self._remarks, self.absolute = remarks, str(path.absolute())
        self._raw: IO[bytes] | None = None

    def __str__(self) -> str:
        return str(self.path)

    def note(self, text: str, *, is_warning: bool = False) -> None:
        self._remarks.append(Remark(f"{self.path.name}: {text}", is_warning))

    def is_row(self, columns: Iterable[Any]) -> bool:
        """Whether these names are those of a row's columns, as against a title's words or a wrapper's keys."""
        return is_known_shape(columns, self.config)

    @property
    def position(self) -> int:
        """How many of the bytes on disk have been read."""
        return self._raw.tell() if self._raw and not self._raw.closed else 0

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        with self.path.open("rb") as raw:
            self._raw, start = raw, raw.peek()
            unpack = next((unpack for magic, unpack in _UNPACKERS.items() if re.match(magic, start)), None)
            yield unpack(raw) if unpack else raw

    @contextmanager
    def seekable(self) -> Iterator[IO[Any]]:
        """For containers that are read from their end. A compressed one is unpacked into memory."""
        with self.binary() as stream:
            yield stream if stream is self._raw else io.BytesIO(stream.read())

    def blocks(self) -> Iterator[str]:
        """Its text. Blank blocks wait until more follows, so that no reader works through what is then refused."""
        waiting: list[str] = []
        line = next_line = 1  # the one after the last with content, and the one that the next block begins in
        with self._text() as text:
            while block := text.read(_BLOCK):
                waiting.append(block)
                content = block.rstrip(_BLANK)
                if content:
                    line = next_line + content.count("\n") + ("\n" in block[len(content) :])
                    yield from waiting
                    waiting = []
                elif sum(map(len, waiting)) > MAX_CHARACTERS:
                    raise UserError(
                        f"{self}, line {line}: from there on, more than {MAX_CHARACTERS:,} characters are blank. "
                        "Take them out, or check that this is the right file."
                    )
                next_line += block.count("\n")
        yield from waiting

    def lines(self, longest: int) -> Iterator[str]:
        """A longer one comes in pieces."""
        rest = ""
        for block in self.blocks():
            text, rest = io.StringIO(rest + block, newline="\n"), ""
            while line := text.readline(longest):
                if line.endswith("\n") or len(line) == longest:
                    yield line
                else:
                    rest = line
        if rest:
            yield rest

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        """Line ends become \\n. A byte that the encoding lacks becomes a lone surrogate, which breaks only its row."""
        encoding = self._encoding
        with self.binary() as stream, io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
            yield text

    @functools.cached_property
    def head(self) -> bytes:
        with self.binary() as stream:
            return stream.read(_HEAD_BYTES)

    @functools.cached_property
    def text_head(self) -> str:
        with self._text() as text:
            return text.read(_HEAD_BYTES)

    @functools.cached_property
    def _encoding(self) -> str:
        if self.config.encoding != "auto":
            if codecs.lookup(self.config.encoding).name == "utf-8":
                return "utf-8-sig"
            return self.config.encoding
        import chardet

        found = chardet.detect(self.head, include_encodings=_ENCODINGS, compat_names=False, max_bytes=_HEAD_BYTES)
        name = _AS_UTF8.get(found["encoding"], str(found["encoding"]))
        if not name.startswith("utf-8"):
            sample = re.search(r".{0,15}[^\x00-\x7f].{0,15}|$", self.head.decode(name, errors="replace"))
            shown = f', as in "{sample[0].strip()}"' if sample and sample[0] else ""
            is_a_guess = not name.startswith("utf")  # the code pages differ in a few letters only
            self.note(
                f"read as {name}{shown}. If that is wrong, name another with dataset.encoding", is_warning=is_a_guess
            )
        return name
