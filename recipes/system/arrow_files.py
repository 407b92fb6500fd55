"""Opens Parquet and Arrow files so that they are read a little at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def open_parquet(source: Any) -> Any:
    from pyarrow import parquet

    return parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)


def open_arrow(source: Any, *, is_stream: bool) -> tuple[Any, Iterator[Any]]:
    """Its schema and its batches."""
    from pyarrow import ipc

    reader = ipc.open_stream(source) if is_stream else ipc.open_file(source)
    return reader.schema, iter(reader) if is_stream else map(reader.get_batch, range(reader.num_record_batches))
