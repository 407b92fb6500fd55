"""Opens one file as bytes or as text, whatever its compression and encoding."""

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

# What every reader yields: pairs of a place in the file, such as "line 3", and the row at that place.
# Where a row cannot be read, a BrokenRow that says what is wrong stands in for it.
Records = Iterator[tuple[str, Any]]

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_HEAD_SIZE = 1 << 20
_BLOCK_SIZE = 1 << 20
_BLANK_CHARACTERS = ' \t\n\v\f\xa0\ufeff\x00\x1a,;|"'  # includes all that a table's empty rows are made of
_CANDIDATE_ENCODINGS = [
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "cp874",
    "cp932",
    "cp949",
    *(f"cp{page}" for page in range(1250, 1259)),
    "gb18030",
    "big5",
    "euc-jp",
    "koi8-r",
]


def number_rows(rows: Iterable[Any]) -> Records:
    """Pair each row with its place: "row 1", "row 2" and so on."""
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _open_zstandard(raw: IO[bytes]) -> IO[bytes]:
    """Return a stream of the decompressed bytes of a Zstandard file."""
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))


# Each key is a pattern for the bytes that such a compressed file begins with.
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": _open_zstandard,
}


def data_suffix(path: Path) -> str:
    """Return a path's suffix in lower case, ignoring compression: `.jsonl` for `rows.JSONL.gz`."""
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return path.suffix.lower()


def _decompressed(raw: io.BufferedReader) -> IO[bytes]:
    """Return a stream that decompresses an open file, or the file itself if it is not compressed."""
    first_bytes = raw.peek()
    for magic, decompress in _DECOMPRESSORS.items():
        if re.match(magic, first_bytes):
            return decompress(raw)
    return raw


class DataFile:
    """One file of rows, with the settings that it is read by. Every reader takes one."""

    def __init__(
        self,
        path: Path,
        config: DatasetConfig,
        remarks: Remarks,
        *,
        held_out: bool = False,
        keeps_every_row: bool = False,
    ) -> None:
        """Describe a file without opening it. Notes for the user are appended to `remarks`.

        With `held_out`, a file that holds several splits gives its evaluation split. With `keeps_every_row`, the
        readers yield empty and hidden rows too.
        """
        self.path = path
        self.absolute_path = str(path.absolute())
        self.config = config
        self.held_out = held_out
        self.keeps_every_row = keeps_every_row
        self._remarks = remarks
        self._raw: IO[bytes] | None = None  # the file on disk, as it was last opened

    def __str__(self) -> str:
        return str(self.path)

    def note(self, text: str, *, is_warning: bool = False) -> None:
        """Record a note or a warning for the user, prefixed with this file's name."""
        self._remarks.append(Remark(f"{self.path.name}: {text}", is_warning))

    def has_known_columns(self, names: Iterable[Any]) -> bool:
        """Return whether `names` are the columns of a known kind of row, and not a title or a wrapper's keys."""
        return is_known_shape(names, self.config)

    @property
    def bytes_read(self) -> int:
        """How many of the bytes on disk have been read, or 0 if the file is not open."""
        if self._raw is None or self._raw.closed:
            return 0
        return self._raw.tell()

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        """Open the file as a stream of bytes, decompressing it if need be."""
        with self.path.open("rb") as raw:
            self._raw = raw
            yield _decompressed(raw)

    @contextmanager
    def seekable(self) -> Iterator[IO[Any]]:
        """Open the file as bytes that allow seeking, for formats that are read from their end.

        A compressed file is unpacked into memory.
        """
        with self.binary() as stream:
            if stream is self._raw:
                yield stream
            else:
                yield io.BytesIO(stream.read())

    def blocks(self) -> Iterator[str]:
        """Yield the file's text in large blocks. Raise `UserError` at a blank stretch longer than any row may be.

        Blank blocks are held back until content follows, so that no reader spends time on text that is then refused.
        """
        held_back: list[str] = []
        blank_from_line = 1  # the line after the last line with content
        block_start_line = 1
        with self._open_text() as text:
            for block in iter(functools.partial(text.read, _BLOCK_SIZE), ""):
                held_back.append(block)
                content = block.rstrip(_BLANK_CHARACTERS)
                if content:
                    blank_from_line = block_start_line + content.count("\n")
                    if "\n" in block[len(content) :]:
                        blank_from_line += 1
                    yield from held_back
                    held_back = []
                elif sum(len(blank) for blank in held_back) > MAX_CHARACTERS:
                    raise UserError(
                        f"{self}, line {blank_from_line}: from there on, more than {MAX_CHARACTERS:,} characters "
                        "are blank. Take them out, or check that this is the right file."
                    )
                block_start_line += block.count("\n")
        yield from held_back

    def lines(self, max_length: int) -> Iterator[str]:
        """Yield the file's lines with their line ends. A line of over `max_length` characters comes in pieces."""
        unfinished = ""  # the start of a line that goes on in the next block
        for block in self.blocks():
            text = io.StringIO(unfinished + block, newline="\n")
            unfinished = ""
            for line in iter(functools.partial(text.readline, max_length), ""):
                if line.endswith("\n") or len(line) == max_length:
                    yield line
                else:
                    unfinished = line
        if unfinished:
            yield unfinished

    @functools.cached_property
    def head(self) -> bytes:
        """The first megabyte of the decompressed file, from which its kind and its encoding are detected."""
        with self.binary() as stream:
            return stream.read(_HEAD_SIZE)

    @functools.cached_property
    def text_head(self) -> str:
        """The first million or so characters of the decoded file."""
        with self._open_text() as text:
            return text.read(_HEAD_SIZE)

    @contextmanager
    def _open_text(self) -> Iterator[IO[str]]:
        """Open the file as text in which every line ends with \\n.

        A byte that the encoding lacks becomes a lone surrogate, so that it breaks only its own row.
        """
        encoding = self._encoding  # before the file is opened, since detecting the encoding opens it too
        with self.binary() as stream, io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
            yield text

    @functools.cached_property
    def _encoding(self) -> str:
        """The codec to decode the file with: `dataset.encoding`, or a detected one if that is `auto`."""
        if self.config.encoding == "auto":
            return self._detect_encoding()
        if codecs.lookup(self.config.encoding).name == "utf-8":
            return "utf-8-sig"  # which also drops a byte order mark
        return self.config.encoding

    def _detect_encoding(self) -> str:
        """Return the encoding that the file's first bytes suggest, and tell the user if it is not UTF-8."""
        import chardet

        detected = chardet.detect(
            self.head, include_encodings=_CANDIDATE_ENCODINGS, compat_names=False, max_bytes=_HEAD_SIZE
        )
        encoding = detected["encoding"]
        # A file that begins in ASCII may go on in UTF-8. chardet names no encoding for text with control characters.
        if encoding is None or encoding == "ascii":
            return "utf-8"
        if encoding.startswith("utf-8"):
            return encoding

        message = f"read as {encoding}"
        non_ascii = re.search(r".{0,15}[^\x00-\x7f].{0,15}", self.head.decode(encoding, errors="replace"))
        if non_ascii:
            message += f', as in "{non_ascii[0].strip()}"'
        is_a_guess = not encoding.startswith("utf")  # the code pages differ in a few letters only
        self.note(f"{message}. If that is wrong, name another with dataset.encoding", is_warning=is_a_guess)
        return encoding
