"""Tells what kind of file this is, by its content before its name, and hands it to that kind's reader."""

from __future__ import annotations

import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from recipes.core.errors import UserError, first_line
from recipes.data.readers.arrow import read_arrow, read_parquet
from recipes.data.readers.data_file import COMPRESSED, DataFile, Records
from recipes.data.readers.delimited import has_header, read_delimited
from recipes.data.readers.json_rows import begins_as_json, read_json
from recipes.data.readers.sheets.workbook import read_workbook
from recipes.data.readers.text import read_text
from recipes.images.sources import looks_like_an_image

Reader = Callable[[DataFile], Records]

READERS: dict[str, Reader] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), read_workbook),
    ".parquet": read_parquet,
    **dict.fromkeys((".arrow", ".feather"), read_arrow),
    **dict.fromkeys((".txt", ".md"), read_text),
}
_MAGIC: dict[bytes, Reader] = {
    rb"PAR1[\x00-\x1f]": read_parquet,
    rb"ARROW1\x00|\xff\xff\xff\xff": read_arrow,
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": read_workbook,
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError)
_NOT_DATA = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.",
    rb"%PDF-": "is a PDF. Extract its text, and save that as .txt.",
    rb"(?s).{257}ustar": "is a tar archive. Unpack it, and name the folder.",
}


def suffix_of(path: Path) -> str:
    """`.jsonl` for `rows.JSONL.gz` too."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def is_workbook(file: DataFile) -> bool:
    try:
        return any(reader is read_workbook and re.match(magic, file.head) for magic, reader in _MAGIC.items())
    except _DAMAGE:  # reading it will say so
        return True


def read_file(file: DataFile) -> Records:
    try:
        yield from _reader_of(file)(file)
    except UnicodeError as error:
        raise UserError(f"{file} cannot be decoded: {error}. Name its encoding with dataset.encoding.") from None
    except _DAMAGE as error:
        problem = getattr(error, "strerror", None) or f"{first_line(error)}. Copy or write it again"
        raise UserError(f"{file} cannot be read: {problem}.") from None


def is_image(path: Path) -> bool:
    return looks_like_an_image(path.suffix)


def _reader_of(file: DataFile) -> Reader:
    if is_image(file.path):
        return lambda file: iter([("the image", {"image": file.absolute})])
    for magic, reader in _MAGIC.items():
        if re.match(magic, file.head):
            return reader
    for magic, problem in _NOT_DATA.items():
        if re.match(magic, file.head):
            raise UserError(f"{file} {problem}")

    suffix = suffix_of(file.path)
    by_name = READERS.get(suffix)
    if by_name is read_text and file.config.format == "text":
        return read_text
    if begins_as_json(file):
        return read_json
    if has_header(file):
        return read_delimited
    if file.config.format != "text" and re.match(r"\s*<(!doctype html|html)", file.text_head, re.IGNORECASE):
        raise UserError(f"{file} is a web page, as a failed download leaves. Fetch the raw file.")
    if by_name is None and suffix and file.config.format != "text":
        raise UserError(
            f"{file} is not a kind of data that can be read. Save it as {', '.join(READERS)}, "
            "or train on it as plain text with dataset.format=text."
        )
    return by_name or read_text
