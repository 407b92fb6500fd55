"""One source of rows, with the settings that it is read by."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from recipes.core.config import DatasetConfig
from recipes.core.errors import UserError
from recipes.data.examples import BrokenRow, PartlyRead, Remarks
from recipes.data.formats.advice import suggest_headers
from recipes.data.formats.nesting import exploded
from recipes.data.readers.containers import is_workbook, read_file
from recipes.data.readers.data_file import DataFile
from recipes.data.readers.hub import cached_files
from recipes.data.readers.locate import find_files
from recipes.data.readers.memory import read_table

EVAL_PATH_KEY = "dataset.eval_path"
_NOT_A_ROW = 'it is not a row. A row is an object, such as {"prompt": ..., "completion": ...}.'


class Row(NamedTuple):
    """A row as it was read, before its format is known."""

    origin: str  # such as "rows.jsonl, line 3"
    values: dict[str, Any] | Exception  # by column, or the BrokenRow or UselessRow that says why there are none


@dataclass
class Source:
    """A file, a folder, a glob, a hub dataset or a table in memory, whose rows `rows()` yields."""

    key: str  # the config key that named this source, such as "dataset.path"
    config: DatasetConfig
    weight: float | None = None  # its share of a mix
    table: Any = None  # the rows, if they are in memory
    keeps_every_row: bool = False  # whether empty and hidden rows are yielded too
    file_remarks: Remarks = field(default_factory=list)  # notes for the user on which files were found
    remarks: Remarks = field(default_factory=list)  # notes for the user on how the files were read
    _open_file: DataFile | None = None
    _bytes_of_finished_files: int = 0
    # Made from the first row that needs it and repeated for the others, so that the user is told once.
    _header_advice: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return self.config.path or "the table"

    @functools.cached_property
    def local_files(self) -> list[Path]:
        """The source's files on this machine, looked for once. A hub dataset and a table have none."""
        return self.find()

    def find(self) -> list[Path]:
        """Look for the source's files on this machine and return them. A hub dataset and a table have none."""
        path = self.config.path
        if not path:
            return []

        # A copy of a hub dataset has its parts in folders, and only the part that is asked for may be read.
        for folder in (self.config.data_dir, self.config.subset):
            if folder and Path(path, folder).is_dir():
                path = str(Path(path, folder))
                break

        split = None if self._takes_any_held_out_split else self.config.split
        return find_files(self.key, path, split, self.file_remarks)

    def has_part(self, key: str) -> bool:
        """Return whether the setting `key`, which is "subset", "data_dir" or "sheet", can apply to this source."""
        try:
            files = self.find()
        except UserError:  # the user has already been told of this error
            return True

        if key == "sheet":
            return any(is_workbook(DataFile(path, self.config, [])) for path in files)
        if not self.config.path:
            return False
        is_on_hub = not files
        return is_on_hub or Path(self.config.path, getattr(self.config, key)).is_dir()

    @property
    def _takes_any_held_out_split(self) -> bool:
        """Whether this is `dataset.eval_path` without `eval_split`, so that any test or validation split will do."""
        return self.key == EVAL_PATH_KEY and not self.config.eval_split

    @property
    def is_on_hub(self) -> bool:
        """Whether the source's path is the id of a hub dataset, and names nothing on this machine."""
        return self.config.path is not None and not self.local_files

    @functools.cached_property
    def files(self) -> list[Path]:
        """The files to read: the local files, or those of a hub dataset, which is downloaded if need be."""
        if self.is_on_hub:
            return self.fetch()
        return self.local_files

    def fetch(self, *, refresh: bool = False) -> list[Path]:
        """Return the cached files of this hub dataset. Download them if they are missing, or if `refresh` is set."""
        files = cached_files(str(self), self.config, held_out=self._takes_any_held_out_split, refresh=refresh)
        return [Path(file) for file in files]

    def rows(self) -> Iterator[Row]:
        """Return an iterator over the source's rows, after `dataset.explode` and up to `dataset.max_rows`."""
        rows: Iterator[Row] = (Row(origin, self._as_row_values(record)) for origin, record in self._records())
        if self.config.explode:
            rows = _explode_rows(rows, self.config.explode)
        return itertools.islice(rows, self.config.max_rows)

    @property
    def current_file(self) -> str:
        """The absolute path of the file that the last row came from, or "" for a table in memory."""
        if self._open_file is None:
            return ""
        return self._open_file.absolute_path

    @property
    def share_read(self) -> float | None:
        """The share of the files' bytes that has been read, from 0 to 1, or None if the source has no bytes on disk."""
        if not self._total_bytes:
            return None
        bytes_read = self._bytes_of_finished_files
        if self._open_file is not None:
            bytes_read += self._open_file.bytes_read
        return bytes_read / self._total_bytes

    @functools.cached_property
    def _total_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def _records(self) -> Iterator[tuple[str, Any]]:
        """Yield each raw record of the table or of the files with its origin, and keep track of the progress."""
        self._bytes_of_finished_files = 0
        if self.table is not None:
            yield from read_table(self.table)

        for path in self.files:
            self._open_file = DataFile(
                path,
                self.config,
                self.remarks,
                held_out=self._takes_any_held_out_split,
                keeps_every_row=self.keeps_every_row,
            )
            name = f"{self} ({path.name})" if self.is_on_hub else str(path)
            for place, record in read_file(self._open_file):
                yield f"{name}, {place}", record
            self._open_file = None
            self._bytes_of_finished_files += path.stat().st_size

    def _as_row_values(self, record: Any) -> dict[str, Any] | Exception:
        """Return a reader's record as a dict by column, or as the exception that says why it is no row.

        A list or a lone value becomes a row only if `dataset.header` gives a name to each of its values.
        """
        if isinstance(record, dict | Exception):
            return record
        if isinstance(record, Mapping):
            return dict(record)

        cells = record if isinstance(record, list | tuple) else [record]
        if isinstance(self.config.header, list) and len(cells) == len(self.config.header):
            return dict(zip(self.config.header, cells, strict=True))

        if not self._header_advice and cells and all(isinstance(cell, str | int | float) for cell in cells):
            self._header_advice = ["Or name its values in order:", *suggest_headers(cells, ("prompt", "completion"))]
        return PartlyRead("\n".join([_NOT_A_ROW, *self._header_advice]), {"value": record})


def _explode_rows(rows: Iterator[Row], explode_path: str) -> Iterator[Row]:
    """Replace each row with one row for every object in its nested list at `explode_path`, such as `paragraphs.qas`.

    A row that has no such list is yielded as broken, and a row that is already broken passes through.
    """
    for row in rows:
        if isinstance(row.values, Exception):
            yield row
            continue
        try:
            items = exploded(row.values, explode_path)
        except BrokenRow as error:
            yield Row(row.origin, error)
            continue
        for number, item in enumerate(items, 1):
            yield Row(f"{row.origin}, item {number}", item)
