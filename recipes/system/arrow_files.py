"""Opens Parquet and Arrow files so that they are read a little at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def open_parquet(source: Any) -> Any:
    """Open a Parquet file with a small buffer and no reading ahead."""
    from pyarrow import parquet

    return parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)


def open_arrow(source: Any, *, is_stream: bool) -> tuple[Any, Iterator[Any]]:
    """Open Arrow data in the streaming or the file format, and return its schema and an iterator of its batches."""
    from pyarrow import ipc

    if is_stream:
        reader = ipc.open_stream(source)
        return reader.schema, iter(reader)
    reader = ipc.open_file(source)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
