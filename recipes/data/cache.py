"""The cache of prepared data. Each entry is a folder that the first process to ask builds, whole or not at all."""

from __future__ import annotations

import atexit
import fcntl
import functools
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from recipes.core.errors import RunError, UserError
from recipes.distributed.watchdog import pulse
from recipes.system.permissions import current_umask, usual_umask
from recipes.terminal.progress import report_progress

_MAX_UNUSED_SECONDS = 30 * 24 * 3600
_LIMIT_VARIABLE = "TUNEWRIGHT_CACHE_GB"
_DEFAULT_LIMIT_GB = 20
# Lists the name and size of each other file in an entry. A process that uses the entry holds a shared lock on it.
_MANIFEST = "sizes.txt"

# For each open `holding_entries` context, innermost last, the locks that it releases when it ends.
_held_locks: list[ExitStack] = []


class _EntryUsage(NamedTuple):
    """When a cache entry was last used, and its size in bytes. Sorting puts the least recently used first."""

    last_used: float
    size: int
    folder: Path


def cache_root() -> Path:
    """Return the cache's folder, which is beside the caches of `datasets`.

    If that folder cannot be written, return a temporary folder that lasts as long as this process.
    """
    import datasets

    root = Path(datasets.config.HF_DATASETS_CACHE, "tunewright", "tokens")
    with suppress(OSError), usual_umask():
        root.mkdir(parents=True, exist_ok=True)
    if os.access(root, os.W_OK):
        return root
    return _temporary_root()


def cached(key: str, build: Callable[[Path], None], is_current: Callable[[Path], bool] = lambda entry: True) -> Path:
    """Return the folder of the cache entry `key`, and evict older entries if the cache is too large.

    If the entry is missing, damaged or not `is_current`, first call `build` with an empty folder to fill.
    """
    hidden_from_others = current_umask() & stat.S_IROTH
    if hidden_from_others:  # other users could neither read nor replace this entry, so each user gets their own
        key = f"{key}-{os.getuid()}"
    entry = cache_root() / key

    with explaining_disk_errors(), _locked(entry.with_suffix(".lock")):
        if not (_is_intact(entry) and is_current(entry)):
            _build_entry(entry, build)
        with suppress(OSError):  # the entry may be another user's
            os.utime(entry)
        if _held_locks:
            manifest = _held_locks[-1].enter_context((entry / _MANIFEST).open("rb"))
            fcntl.flock(manifest, fcntl.LOCK_SH)
        _evict(entry.parent)
    return entry


@contextmanager
def holding_entries() -> Iterator[None]:
    """Keep every process from evicting the entries that `cached` returns inside this context. It wraps a command."""
    with ExitStack() as locks:
        _held_locks.append(locks)
        try:
            yield
        finally:
            _held_locks.pop()


@contextmanager
def explaining_disk_errors() -> Iterator[None]:
    """Turn an `OSError` from writing to the cache into a `RunError` that names the folder and the fix."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"the prepared data cannot be written in {cache_root()}: {error.strerror or error}. "
            "Make room there, or name another folder in HF_DATASETS_CACHE."
        ) from error


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold the lock file at `path`. While another process has it, tell the user and the watchdog that we wait."""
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


def _build_entry(entry: Path, build: Callable[[Path], None]) -> None:
    """Replace `entry` with what `build` writes. Build under another name, so that nobody finds half an entry."""
    partial = entry.with_suffix(".partial")
    shutil.rmtree(entry, ignore_errors=True)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        build(partial)
        (partial / _MANIFEST).write_text(_manifest_of(partial), encoding="utf-8")
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_intact(entry: Path) -> bool:
    """Return whether the entry exists and its files have the sizes that its manifest lists.

    On a scratch disk, a cleaner may delete a file, and a power cut may cut one short.
    """
    try:
        return (entry / _MANIFEST).read_text(encoding="utf-8") == _manifest_of(entry)
    except (OSError, ValueError):
        return False


def _manifest_of(folder: Path) -> str:
    """Return a line with the name and size of each file in the folder, except the manifest itself."""
    files = [file for file in sorted(folder.iterdir()) if file.name != _MANIFEST]
    return "".join(f"{file.name} {file.stat().st_size}\n" for file in files)


def _evict(root: Path) -> None:
    """Remove the least recently used entries, until the rest are recent and together within the size limit."""
    entries = []
    for folder in root.iterdir():
        if not folder.is_dir():
            continue
        with suppress(OSError):  # another process may be evicting too
            last_used = folder.stat().st_mtime
            size = sum(file.stat().st_size for file in folder.iterdir())
            entries.append(_EntryUsage(last_used, size, folder))

    excess = sum(entry.size for entry in entries) - _limit_in_bytes()
    for entry in sorted(entries):
        if excess > 0 or time.time() - entry.last_used > _MAX_UNUSED_SECONDS:
            with suppress(OSError):  # the entry is in use, or is another user's
                _remove_if_unused(entry.folder)
                excess -= entry.size


def _remove_if_unused(entry: Path) -> None:
    """Delete the entry, or raise `OSError` if a process is building or holding it."""
    with FileLock(entry.with_suffix(".lock"), timeout=0), ExitStack() as stack:
        with suppress(FileNotFoundError):  # an entry that was never finished has no manifest
            manifest = stack.enter_context((entry / _MANIFEST).open("r+b"))
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(entry)


def _limit_in_bytes() -> float:
    """Return the cache's size limit, which an environment variable may set in gigabytes."""
    gigabytes = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    try:
        return float(gigabytes) * 1e9
    except ValueError:
        raise UserError(
            f"{_LIMIT_VARIABLE}={gigabytes}: expected a number of gigabytes, such as {_DEFAULT_LIMIT_GB}."
        ) from None


@functools.cache
def _temporary_root() -> Path:
    """Return this process's temporary cache folder, which is deleted when the process exits."""
    root = tempfile.mkdtemp(prefix="tunewright-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root)
