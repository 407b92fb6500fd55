"""Detects a file's kind, from its content first and its name second, and reads it with that kind's reader."""

from __future__ import annotations

import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from recipes.core.errors import UserError, first_line
from recipes.data.readers.arrow import read_arrow, read_parquet
from recipes.data.readers.data_file import DataFile, Records, data_suffix
from recipes.data.readers.delimited import looks_like_table, read_delimited
from recipes.data.readers.json_rows import looks_like_json, read_json
from recipes.data.readers.sheets.workbook import read_workbook
from recipes.data.readers.text import read_text
from recipes.images.sources import looks_like_an_image

Reader = Callable[[DataFile], Records]

READERS_BY_SUFFIX: dict[str, Reader] = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".xls": read_workbook,
    ".ods": read_workbook,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".feather": read_arrow,
    ".txt": read_text,
    ".md": read_text,
}
# A "magic" is a pattern for the bytes that one kind of file begins with.
_WORKBOOK_MAGIC = rb"PK\x03\x04|\xd0\xcf\x11\xe0"
_READERS_BY_MAGIC: dict[bytes, Reader] = {
    rb"PAR1[\x00-\x1f]": read_parquet,
    rb"ARROW1\x00|\xff\xff\xff\xff": read_arrow,
    _WORKBOOK_MAGIC: read_workbook,
}
_REFUSALS_BY_MAGIC = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.",
    rb"%PDF-": "is a PDF. Extract its text, and save that as .txt.",
    rb"(?s).{257}ustar": "is a tar archive. Unpack it, and name the folder.",
}
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)


def read_file(file: DataFile) -> Records:
    """Yield the rows of a file of any supported kind. Raise `UserError` if it cannot be read or decoded."""
    try:
        reader = _choose_reader(file)
        yield from reader(file)
    except UnicodeError as error:
        raise UserError(f"{file} cannot be decoded: {error}. Name its encoding with dataset.encoding.") from None
    except _READ_ERRORS as error:
        problem = getattr(error, "strerror", None) or f"{first_line(error)}. Copy or write it again"
        raise UserError(f"{file} cannot be read: {problem}.") from None


def is_workbook(file: DataFile) -> bool:
    """Return whether a file begins as a workbook does.

    An unreadable file counts as a workbook, so that the user hears of the damage when its rows are read.
    """
    try:
        return bool(re.match(_WORKBOOK_MAGIC, file.head))
    except _READ_ERRORS:
        return True


def is_image(path: Path) -> bool:
    """Return whether a path has the suffix of an image file."""
    return looks_like_an_image(path.suffix)


def _choose_reader(file: DataFile) -> Reader:
    """Return the function that reads this kind of file. Raise `UserError` for a known kind that holds no rows."""
    if is_image(file.path):
        return _read_image
    for magic, reader in _READERS_BY_MAGIC.items():
        if re.match(magic, file.head):
            return reader
    for magic, problem in _REFUSALS_BY_MAGIC.items():
        if re.match(magic, file.head):
            raise UserError(f"{file} {problem}")
    return _choose_text_reader(file)


def _choose_text_reader(file: DataFile) -> Reader:
    """Return the reader for a file that has no binary signature: by how its text begins, or else by its suffix."""
    suffix = data_suffix(file.path)
    reader_by_suffix = READERS_BY_SUFFIX.get(suffix)
    wants_plain_text = file.config.format == "text"

    if reader_by_suffix is read_text and wants_plain_text:
        return read_text
    if looks_like_json(file):
        return read_json
    if looks_like_table(file):
        return read_delimited

    if not wants_plain_text:
        if re.match(r"\s*<(!doctype html|html)", file.text_head, re.IGNORECASE):
            raise UserError(f"{file} is a web page, as a failed download leaves. Fetch the raw file.")
        if suffix and reader_by_suffix is None:
            raise UserError(
                f"{file} is not a kind of data that can be read. Save it as {', '.join(READERS_BY_SUFFIX)}, "
                "or train on it as plain text with dataset.format=text."
            )
    return reader_by_suffix or read_text


def _read_image(file: DataFile) -> Records:
    """Yield the single row that an image file stands for, which holds the image's path."""
    yield "the image", {"image": file.absolute_path}
