"""A source's rows in a form that can be gone through more than once, and a digest of them."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import xxhash

from recipes.core.errors import UserError
from recipes.core.plugin import Plugin
from recipes.data.batches import pickled_batches, row_plugins
from recipes.data.cache import cache_root, explaining_disk_errors
from recipes.data.readers.source import Source
from recipes.distributed.watchdog import pulse
from recipes.run_folder.durable import blocks_of
from recipes.run_folder.identity import digest_of
from recipes.terminal.progress import report_progress


@dataclass(frozen=True)
class Content:
    source: Source
    digest: str
    batches: Callable[[], Iterable[bytes]]
    share_read: Callable[[], float | None]


@contextmanager
def content_of(source: Source, plugins: Mapping[str, Plugin]) -> Iterator[Content]:
    plugins = row_plugins(plugins)
    # A table has no bytes, a plugin may read anything, and the rest of a file may be vast: rows tell instead.
    if not (plugins or source.table is not None or source.config.max_rows):
        yield Content(source, _files_digest(source), lambda: pickled_batches(source, {}), lambda: source.share_read)
        return
    with explaining_disk_errors():
        spool = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
    with spool:
        with explaining_disk_errors():
            digest, size = _spooled(pickled_batches(source, plugins), spool, source), spool.tell()
        digest = digest_of([digest, source.remarks])
        yield Content(source, digest, lambda: _unspooled(spool, size), lambda: spool.tell() / size)


def _spooled(batches: Iterable[bytes], spool: IO[bytes], source: Source) -> str:
    digest = xxhash.xxh3_128()
    for batch in batches:
        pickle.dump(batch, spool)
        digest.update(batch)
        report_progress(f"reading {source}", source.share_read)
        pulse()
    return digest.hexdigest()


def _unspooled(spool: IO[bytes], size: int) -> Iterator[bytes]:
    spool.seek(0)
    while spool.tell() < size:
        yield pickle.load(spool)


def _files_digest(source: Source) -> str:
    """Their names count too: a name can tell the container, and messages quote it."""
    digest = xxhash.xxh3_128()
    for path in source.files:
        try:
            digest.update(ascii((str(path), path.stat().st_size)).encode())
            for block in blocks_of(path):
                digest.update(block)
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}. Check the file and its permissions.") from None
    return digest.hexdigest()
