"""A run keeps its tokenized held-out rows, so that it can be scored again without its data or its plugins."""

from __future__ import annotations

from pathlib import Path

from recipes.core.run import PreparedData
from recipes.run_folder.durable import PARTIAL, publish_file

HELD_OUT = "held_out.parquet"
_ORIGIN = "origin"


def write_held_out(folder: Path, data: PreparedData) -> None:
    from pyarrow import parquet

    if data.held_out is None or data.origins is None:
        return
    rows, origins = (one.with_format("arrow")[:] for one in (data.held_out, data.origins.held_out))
    partial = folder / f".{HELD_OUT}{PARTIAL}"
    parquet.write_table(rows.append_column(_ORIGIN, origins[_ORIGIN]), partial, compression="zstd")
    publish_file(partial, folder / HELD_OUT)


def read_held_out(folder: Path) -> list[dict[str, list[int]]]:
    from pyarrow import parquet

    rows = parquet.read_table(folder / HELD_OUT).to_pylist() if (folder / HELD_OUT).is_file() else []
    return [{name: ids for name, ids in row.items() if name != _ORIGIN} for row in rows]


def read_origins(folder: Path) -> list[str]:
    """Where in its file each row is. Earlier releases did not keep that."""
    from pyarrow import parquet

    if not (file := folder / HELD_OUT).is_file() or _ORIGIN not in parquet.read_schema(file).names:
        return []
    return parquet.read_table(file, columns=[_ORIGIN])[_ORIGIN].to_pylist()
