"""Folders that are built once, by whichever process asks first, and appear whole or not at all."""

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

from filelock import FileLock, Timeout

from recipes.core.errors import RunError, UserError
from recipes.distributed.watchdog import pulse
from recipes.system.permissions import current_umask, usual_umask
from recipes.terminal.progress import report_progress

_KEPT_SECONDS = 30 * 24 * 3600  # since an entry was last used
_SIZES = "sizes.txt"
_LIMIT, _USUAL_GB = "TUNEWRIGHT_CACHE_GB", 20
_holders: list[ExitStack] = []


def cache_root() -> Path:
    """Beside the caches of `datasets`, or where that cannot be written, a folder that lasts as long as this process."""
    import datasets

    root = Path(datasets.config.HF_DATASETS_CACHE, "tunewright", "tokens")
    with suppress(OSError), usual_umask():
        root.mkdir(parents=True, exist_ok=True)
    return root if os.access(root, os.W_OK) else _temporary_root()


def cached(key: str, build: Callable[[Path], None], is_current: Callable[[Path], bool] = bool) -> Path:
    """The folder of that key, which `build` fills if need be. Older entries then make room for it."""
    is_private = current_umask() & stat.S_IROTH  # then other users could neither read nor replace the entry
    entry = cache_root() / (f"{key}-{os.getuid()}" if is_private else key)
    with explaining_disk_errors(), _locked(entry.with_suffix(".lock")):
        if not (_is_whole(entry) and is_current(entry)):
            partial = entry.with_suffix(".partial")
            for folder in (entry, partial):
                shutil.rmtree(folder, ignore_errors=True)
            partial.mkdir()
            try:
                build(partial)
                (partial / _SIZES).write_text(_sizes(partial), encoding="utf-8")
                partial.rename(entry)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        with suppress(OSError):  # it may be another user's
            os.utime(entry)
        if _holders:
            fcntl.flock(_holders[-1].enter_context((entry / _SIZES).open("rb")), fcntl.LOCK_SH)
        _evict(entry.parent)
    return entry


@contextmanager
def holding_entries() -> Iterator[None]:
    """Around a command. No process evicts an entry that it uses before it ends."""
    with ExitStack() as held:
        _holders.append(held)
        try:
            yield
        finally:
            _holders.pop()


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
    """Remove the entries that were used longest ago, until the rest are recent and within the limit."""
    entries = []
    for entry in filter(Path.is_dir, root.iterdir()):
        with suppress(OSError):  # another process may be evicting too
            entries.append((entry.stat().st_mtime, sum(file.stat().st_size for file in entry.iterdir()), entry))
    excess = sum(size for _, size, _ in entries) - _limit_in_bytes()
    for used_at, size, entry in sorted(entries):
        if excess > 0 or time.time() - used_at > _KEPT_SECONDS:
            with suppress(OSError):  # it is in use, or another user's
                _remove_if_unused(entry)
                excess -= size


def _remove_if_unused(entry: Path) -> None:
    with FileLock(entry.with_suffix(".lock"), timeout=0), ExitStack() as stack:
        with suppress(FileNotFoundError):  # it was never finished
            fcntl.flock(stack.enter_context((entry / _SIZES).open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(entry)


def _limit_in_bytes() -> float:
    asked = os.environ.get(_LIMIT) or _USUAL_GB
    try:
        return float(asked) * 1e9
    except ValueError:
        raise UserError(f"{_LIMIT}={asked}: expected a number of gigabytes, such as {_USUAL_GB}.") from None


@functools.cache
def _temporary_root() -> Path:
    root = tempfile.mkdtemp(prefix="tunewright-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root)
