"""Reads rows from files, folders, globs, the hub, or a table in memory. Cells of text files stay text."""

from __future__ import annotations

import csv
import glob
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.core.errors import UserError, did_you_mean, first_line, missing_path
from recipes.core.hub import explaining_hub_errors, looks_like_hub_id

SAMPLE = Path(__file__).parent / "sample"


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    origin: str  # such as "rows.jsonl, line 3"


def find_files(key: str, path: str) -> list[Path]:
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
    return files


def read(key: str, path: str, config: DatasetConfig) -> Iterator[Row]:
    files = find_files(key, path)
    if not files:
        yield from _read_hub(path, config, held_out=key == "dataset.eval_path")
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
    return any(part.startswith(".") for part in path.parts)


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
        records = csv.reader(opened, delimiter=max(",\t;", key=first.count), strict=True)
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


def _read_hub(repo: str, config: DatasetConfig, *, held_out: bool) -> Iterator[Row]:
    import datasets

    streaming = config.max_rows is not None  # so that a huge set is not downloaded for its first rows
    try:
        with explaining_hub_errors("dataset", repo):
            splits = datasets.load_dataset(repo, config.subset, data_dir=config.data_dir, streaming=streaming)
            tests = [name for name in splits if name.startswith(("val", "dev", "test"))]
            split = tests[0] if held_out and tests else config.split
            if split not in splits:
                hint = did_you_mean(split, splits)
                raise UserError(f"{repo} has no split {split}.{hint} Set dataset.split to one of {', '.join(splits)}.")
            for number, values in enumerate(splits[split], 1):
                yield _row(values, f"{repo}, row {number}")
    except (ValueError, FileNotFoundError, RuntimeError) as error:
        raise UserError(
            f"the dataset {repo} cannot be loaded: {' '.join(str(error).split())}\n"
            "Check dataset.path, dataset.subset and dataset.data_dir."
        ) from error


_READERS: dict[str, Callable[[Path], Iterator[tuple[str, Any]]]] = {
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
    ".txt": _read_text,
}
