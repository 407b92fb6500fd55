"""Reads rows from files, folders, globs, the hub, or a table in memory. Cells of text files stay text."""

from __future__ import annotations

import csv
import glob
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.core.errors import UserError, first_line, missing_path
from recipes.core.hub import looks_like_hub_id
from recipes.data.hub_rows import HELD_OUT_SPLITS, hub_rows

SAMPLE = Path(__file__).parent / "sample"


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    origin: str  # such as "rows.jsonl, line 3"


def find_files(key: str, path: str, split: str) -> list[Path]:
    """The files that a path means, or none if it is a hub id."""
    if Path(path).is_file():
        if Path(path).suffix.lower() not in _READERS:
            raise UserError(f"{key}={path} is not a kind of file that can be read. Save it as {', '.join(_READERS)}.")
        return [Path(path)]
    if Path(path).is_dir():
        found = [file for file in Path(path).rglob("*") if not _is_hidden(file.relative_to(path))]
    elif glob.has_magic(path):
        found = [Path(name) for name in glob.glob(path, recursive=True)]  # noqa: PTH207 (Path.glob takes no root)
    elif _could_be_on_hub(path):
        return []
    else:
        raise UserError(missing_path(key, path))
    files = sorted(file for file in found if file.is_file() and file.suffix.lower() in _READERS)
    if not files:
        raise UserError(f"{key}={path} has no {', '.join(_READERS)} files. Check the path.")
    return _of_split(files, key, Path(path), split) if Path(path).is_dir() else files


def _of_split(files: list[Path], key: str, folder: Path, split: str) -> list[Path]:
    """Where a folder's files are named after splits, the test rows must not be trained on."""

    def named(*splits: str) -> list[Path]:
        word = re.compile(rf"(?<![a-z])({'|'.join(splits)})(ing|id|idation|uation)?(?![a-z])", re.IGNORECASE)
        return [file for file in files if word.search(str(file.relative_to(folder)))]

    if split == "train" and not (named("train") and named(*HELD_OUT_SPLITS)):
        return files
    chosen = named(*HELD_OUT_SPLITS) if key == "dataset.eval_path" else named(re.escape(split))
    if not chosen:
        raise UserError(f"{key}={folder} has no file named after its split. Name the files with a glob instead.")
    return chosen


def read(key: str, path: str, config: DatasetConfig) -> Iterator[Row]:
    files = find_files(key, path, config.split)
    if not files:
        rows = hub_rows(path, config, held_out=key == "dataset.eval_path")
        yield from (_row(values, f"{path}, row {number}") for number, values in enumerate(rows, 1))
    for file in files:
        try:
            for place, values in _READERS[file.suffix.lower()](file):
                yield _row(values, f"{file}, {place}")
        except UnicodeDecodeError:
            raise UserError(f"{file} is not UTF-8 text. Save it with the encoding UTF-8.") from None
        except RecursionError:
            raise UserError(f"{file} is nested too deeply to be rows of data. Check the file.") from None
        except OSError as error:
            raise UserError(f"{file} cannot be read: {error.strerror or first_line(error)}.") from None


def read_table(table: Any) -> Iterator[Row]:
    """The rows of a `Dataset`, a pandas or Polars data frame, or a list of dicts."""
    if hasattr(table, "to_dicts"):
        table = table.to_dicts()
    elif hasattr(table, "iterrows"):
        table = table.astype(object).where(table.notna(), None).to_dict("records")
    elif isinstance(table, Mapping | str | Path) or not isinstance(table, Iterable):
        raise UserError(
            f"dataset= takes a Dataset, a data frame or a list of dicts, not a {type(table).__name__}. "
            "Pick one split of a DatasetDict, and name a file with the override dataset.path=FILE."
        )
    for number, values in enumerate(table, 1):
        yield _row(values, f"row {number}")


def _row(values: Any, origin: str) -> Row:
    if not isinstance(values, Mapping):
        raise UserError(f'{origin} is not a row. A row is an object, such as {{"prompt": ..., "completion": ...}}.')
    return Row(dict(values), origin)


def _is_hidden(path: Path) -> bool:
    is_about_the_data = path.stem.lower() in ("license", "licence", "readme", "dataset_info", "dataset_infos")
    return is_about_the_data or any(part.startswith(".") for part in path.parts)


def _could_be_on_hub(path: str) -> bool:
    """`data/train.jsonl` has the form of a hub id too, but is a file that is missing."""
    is_file_name = Path(path).suffix.lower() in (*_READERS, ".gz", ".xlsx", ".arrow", ".zip")
    return looks_like_hub_id(path) and "/" in path and not is_file_name


def _read_json(file: Path) -> Iterator[tuple[str, Any]]:
    """An array of objects, or objects one after another, on a line each or not, whatever the suffix says."""
    text = file.read_text(encoding="utf-8-sig")
    decoder = json.JSONDecoder()
    position, counted, line = 0, 0, 1
    while (position := _skip_space(text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{file}, line {error.lineno}, column {error.colno} is not valid JSON: {error.msg}. Mend it there."
            ) from None
        if isinstance(value, list):
            yield from ((f"row {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _skip_space(text: str, position: int) -> int:
    while position < len(text) and text[position].isspace():
        position += 1
    return position


def _read_csv(file: Path) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(sys.maxsize)
    with file.open(encoding="utf-8-sig", newline="") as opened:
        first = next((line for line in opened if line.strip()), "")
        opened.seek(0)
        separator = max(",\t;", key=first.count)
        records = csv.reader(opened, delimiter=separator, skipinitialspace=f"{separator} " in first, strict=True)
        header: list[str] = []
        line = 1
        try:
            for cells in records:
                if any(cell.strip() for cell in cells):
                    if not header:
                        header = _header(file, cells)
                    elif len(cells) != len(header):
                        raise UserError(
                            f"{file}, line {line} has {len(cells)} cells, but the header has {len(header)}. "
                            "Put cells that hold the separator or a line break in double quotes."
                        )
                    else:
                        yield f"line {line}", dict(zip(header, cells, strict=True))
                line = records.line_num + 1
        except csv.Error as error:
            raise UserError(f'{file}, line {line} is not valid CSV: {error}. Write a " in a cell as "".') from None


def _header(file: Path, names: list[str]) -> list[str]:
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{file} has two columns named {repeated[0]}. Rename one.")
    return names


def _read_parquet(file: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    try:
        rows = (row for batch in parquet.ParquetFile(file).iter_batches(1024) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise UserError(f"{file} is not valid Parquet: {first_line(error)} Copy or write it again.") from None


def _read_text(file: Path) -> Iterator[tuple[str, Any]]:
    """The whole file is one document, which is later cut into blocks."""
    yield "line 1", {"text": file.read_text(encoding="utf-8-sig")}


_READERS: dict[str, Callable[[Path], Iterator[tuple[str, Any]]]] = {
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
    ".txt": _read_text,
}
