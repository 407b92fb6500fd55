"""Folders that are built once, by whichever process asks first, and appear whole or not at all."""

from __future__ import annotations

import atexit
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from recipes.core.errors import RunError
from recipes.distributed.watchdog import pulse
from recipes.terminal.progress import report_progress

_KEPT_SECONDS = 30 * 24 * 3600  # since an entry was last used
_SIZES = "sizes.txt"


def cache_root() -> Path:
    """Beside the caches of `datasets`, or where that cannot be written, a folder that lasts as long as this process."""
    import datasets

    root = Path(datasets.config.HF_DATASETS_CACHE, "tunewright", "tokens")
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    return root if os.access(root, os.W_OK) else _temporary_root()


def cached(key: str, build: Callable[[Path], None], is_current: Callable[[Path], bool] = bool) -> Path:
    entry = cache_root() / key
    with explaining_disk_errors(), _locked(entry.with_suffix(".lock")):
        if not (_is_whole(entry) and is_current(entry)):
            partial = entry.with_suffix(".partial")
            for folder in (entry, partial):
                shutil.rmtree(folder, ignore_errors=True)
            _evict(entry.parent)
            partial.mkdir()
            try:
                build(partial)
                (partial / _SIZES).write_text(_sizes(partial), encoding="utf-8")
                partial.rename(entry)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        with suppress(OSError):  # it may be another user's
            os.utime(entry)
    return entry


@contextmanager
def explaining_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"the prepared data cannot be written in {cache_root()}: {error.strerror or error}. "
            "Make room there, or name another folder in HF_DATASETS_CACHE."
        ) from error


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = FileLock(path)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=1)
        except Timeout:
            report_progress("waiting for the process that is preparing the same data")
            pulse()
    try:
        yield
    finally:
        lock.release()


def _is_whole(entry: Path) -> bool:
    """Scratch disks lose files to cleaners, and their ends to power cuts."""
    try:
        return (entry / _SIZES).read_text(encoding="utf-8") == _sizes(entry)
    except (OSError, ValueError):
        return False


def _sizes(folder: Path) -> str:
    return "".join(f"{file.name} {file.stat().st_size}\n" for file in sorted(folder.iterdir()) if file.name != _SIZES)


def _evict(root: Path) -> None:
    for entry in root.iterdir():
        with suppress(OSError):  # such as Timeout, for one that is in use
            if entry.is_dir() and time.time() - entry.stat().st_mtime > _KEPT_SECONDS:
                with FileLock(entry.with_suffix(".lock"), timeout=0):
                    shutil.rmtree(entry)


@functools.cache
def _temporary_root() -> Path:
    root = tempfile.mkdtemp(prefix="tunewright-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root)
