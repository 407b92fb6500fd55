"""A run keeps its tokenized held-out rows, so that it can be scored again without its data or its plugins."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from recipes.run_folder.durable import PARTIAL, publish_file

if TYPE_CHECKING:
    from datasets import Dataset

HELD_OUT = "held_out.parquet"


def write_held_out(folder: Path, rows: Dataset) -> None:
    from pyarrow import parquet

    partial = folder / f".{HELD_OUT}{PARTIAL}"
    parquet.write_table(rows.with_format("arrow")[:], partial, compression="zstd")
    publish_file(partial, folder / HELD_OUT)


def read_held_out(folder: Path) -> list[dict[str, list[int]]] | None:
    from pyarrow import parquet

    return parquet.read_table(folder / HELD_OUT).to_pylist() if (folder / HELD_OUT).is_file() else None
