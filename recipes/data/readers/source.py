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
from recipes.data.formats.advice import headers_for
from recipes.data.formats.nesting import exploded
from recipes.data.readers.containers import is_workbook, read_file
from recipes.data.readers.data_file import DataFile
from recipes.data.readers.hub import cached_files
from recipes.data.readers.locate import find_files
from recipes.data.readers.memory import read_table

EVAL_PATH = "dataset.eval_path"
_NOT_A_ROW = 'it is not a row. A row is an object, such as {"prompt": ..., "completion": ...}.'


class Row(NamedTuple):
    origin: str  # such as "rows.jsonl, line 3"
    values: dict[str, Any] | Exception  # or why there are none: a BrokenRow or a UselessRow


@dataclass
class Source:
    key: str  # the config key that named it
    config: DatasetConfig
    weight: float | None = None
    table: Any = None
    keeps_every_row: bool = False  # the empty and the hidden ones too
    # What there is to say of how its files were found, and of how they were read.
    found: Remarks = field(default_factory=list)
    remarks: Remarks = field(default_factory=list)
    _current: DataFile | None = None
    _bytes_done: int = 0
    _header_advice: list[str] = field(default_factory=list)  # from the first row that needs it, so that it is told once

    def __str__(self) -> str:
        return self.config.path or "the table"

    @functools.cached_property
    def local_files(self) -> list[Path]:
        return self.find()

    def find(self) -> list[Path]:
        if not self.config.path:
            return []
        # A copy of a hub dataset has its parts in folders, and only the one that is asked for may be read.
        parts = (Path(self.config.path, name) for name in (self.config.data_dir, self.config.subset) if name)
        path = next((str(part) for part in parts if part.is_dir()), self.config.path)
        return find_files(self.key, path, None if self._takes_any_held_out else self.config.split, self.found)

    def has_part(self, key: str) -> bool:
        """Whether `dataset.subset`, `data_dir` or `sheet` can mean something here."""
        try:
            files = self.find()
        except UserError:  # which is told already
            return True
        if key == "sheet":
            return any(is_workbook(DataFile(path, self.config, [])) for path in files)
        return bool(self.config.path) and (not files or Path(str(self), getattr(self.config, key)).is_dir())

    @property
    def _takes_any_held_out(self) -> bool:
        return self.key == EVAL_PATH and not self.config.eval_split

    @property
    def is_on_hub(self) -> bool:
        return self.config.path is not None and not self.local_files

    @functools.cached_property
    def files(self) -> list[Path]:
        return self.fetch() if self.is_on_hub else self.local_files

    def fetch(self, *, refresh: bool = False) -> list[Path]:
        return list(map(Path, cached_files(str(self), self.config, held_out=self._takes_any_held_out, refresh=refresh)))

    def rows(self) -> Iterator[Row]:
        rows: Iterator[Row] = (Row(origin, self._as_row(values)) for origin, values in self._records())
        path = self.config.explode
        if path:
            rows = (inner for row in rows for inner in _inner_rows(row, path))
        return itertools.islice(rows, self.config.max_rows)

    def _as_row(self, values: Any) -> dict[str, Any] | Exception:
        if isinstance(values, dict | Exception):
            return values
        if isinstance(values, Mapping):
            return dict(values)
        cells = values if isinstance(values, list | tuple) else [values]
        if isinstance(self.config.header, list) and len(cells) == len(self.config.header):
            return dict(zip(self.config.header, cells, strict=True))
        if not self._header_advice and cells and all(isinstance(cell, str | int | float) for cell in cells):
            self._header_advice = ["Or name its values in order:", *headers_for(cells, ("prompt", "completion"))]
        return PartlyRead("\n".join([_NOT_A_ROW, *self._header_advice]), {"value": values})

    @property
    def current_file(self) -> str:
        """The one that the last row came from. A table has none."""
        return self._current.absolute if self._current else ""

    @property
    def share_read(self) -> float | None:
        return (
            (self._bytes_done + (self._current.position if self._current else 0)) / self._size if self._size else None
        )

    @functools.cached_property
    def _size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def _records(self) -> Iterator[tuple[str, Any]]:
        self._bytes_done = 0
        if self.table is not None:
            yield from read_table(self.table)
        for path in self.files:
            self._current = DataFile(
                path, self.config, self.remarks, held_out=self._takes_any_held_out, keeps_every_row=self.keeps_every_row
            )
            name = f"{self} ({path.name})" if self.is_on_hub else str(path)
            yield from ((f"{name}, {place}", values) for place, values in read_file(self._current))
            self._current, self._bytes_done = None, self._bytes_done + path.stat().st_size


def _inner_rows(row: Row, path: str) -> list[Row]:
    if isinstance(row.values, Exception):
        return [row]
    try:
        return [
            Row(f"{row.origin}, item {number}", inner) for number, inner in enumerate(exploded(row.values, path), 1)
        ]
    except BrokenRow as error:
        return [Row(row.origin, error)]
