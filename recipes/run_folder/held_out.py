"""A run keeps its tokenized held-out rows, so that it can be scored again without its data or its plugins."""

from __future__ import annotations

from pathlib import Path

from recipes.core.run import PreparedData
from recipes.run_folder.durable import PARTIAL, publish_file
from recipes.run_folder.migrate import numbered_origins

HELD_OUT = "held_out.parquet"
_ORIGIN = "origin"


def write_held_out(folder: Path, data: PreparedData) -> None:
    """Write a run's held-out rows, if it has any, each with its place in the data file."""
    from pyarrow import parquet

    if data.held_out is None or data.origins is None:
        return
    rows = data.held_out.with_format("arrow")[:]
    origins = data.origins.held_out.with_format("arrow")[:]

    partial = folder / f".{HELD_OUT}{PARTIAL}"
    parquet.write_table(rows.append_column(_ORIGIN, origins[_ORIGIN]), partial, compression="zstd")
    publish_file(partial, folder / HELD_OUT)


def read_held_out(folder: Path) -> list[dict[str, list[int]]]:
    """Return a run's tokenized held-out rows, or an empty list if its folder keeps none."""
    from pyarrow import parquet

    if not (folder / HELD_OUT).is_file():
        return []
    rows = parquet.read_table(folder / HELD_OUT).to_pylist()
    for row in rows:
        row.pop(_ORIGIN, None)
    return rows


def read_origins(folder: Path, row_count: int) -> list[str]:
    """Return where each of a run's `row_count` held-out rows is in its data, such as "rows.csv, line 3"."""
    from pyarrow import parquet

    file = folder / HELD_OUT
    origins = []
    if file.is_file() and _ORIGIN in parquet.read_schema(file).names:
        origins = parquet.read_table(file, columns=[_ORIGIN])[_ORIGIN].to_pylist()
    return origins or numbered_origins(row_count)
