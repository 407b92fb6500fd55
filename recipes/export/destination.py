"""`to=`: a folder or a file that appears whole or not at all, and never over another."""

from __future__ import annotations

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from recipes.core.errors import UserError
from recipes.run_folder.durable import PARTIAL, explaining_disk_trouble, flush, publish_file

_STAGING, _LOCK = ".export.", "lock"


def check_free(to: Path) -> None:
    try:
        is_taken = any(not entry.name.startswith(_STAGING) for entry in to.iterdir()) if to.is_dir() else to.exists()
    except OSError as error:
        raise UserError(f"cannot write to {to}: {error.strerror}. Name another to=.") from None
    if is_taken:
        raise UserError(
            f"{to} {'holds files' if to.is_dir() else 'exists'} already. Name a new or empty folder with to=."
        )


@contextmanager
def staged(to: Path, size: int, *, only: str | None = None) -> Iterator[Path]:
    """A folder on the same disk, which becomes `to` at the end. With `only`, that one file of it does.

    A folder that exists may be a mount point or the current one, so it is filled and not replaced.
    """
    beside = to if to.is_dir() else to.parent
    made = [path for path in (beside, *beside.parents) if not path.exists()]
    staging, lock = beside / f"{_STAGING}{uuid.uuid4().hex[:8]}{PARTIAL}", None
    try:
        lock = _make(staging, to, size)
        (contents := staging / "contents").mkdir()
        with explaining_disk_trouble(staging, named=to, advice="Make room or name another to=. Nothing was kept."):
            yield contents
            for file in contents.iterdir():
                flush(file)
            check_free(to)
            if beside == to:
                _fill(to, contents)
            else:
                publish_file(contents / (only or ""), to)
    finally:
        if lock:
            lock.release()
        shutil.rmtree(staging, ignore_errors=True)
        for path in made:
            with suppress(OSError):  # it holds the export
                path.rmdir()


def _make(staging: Path, to: Path, size: int) -> FileLock:
    for lock in staging.parent.glob(f"{_STAGING}*{PARTIAL}/{_LOCK}"):
        with suppress(OSError), FileLock(lock, blocking=False):  # nobody holds that of an export that was killed
            shutil.rmtree(lock.parent)
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise UserError(f"cannot write to {to}: {error.strerror}. Name another to=.") from None
    if (free := shutil.disk_usage(staging).free) < size:
        raise UserError(f"the export needs {size / 1e9:.1f} GB, and {to} has {free / 1e9:.1f} GB. Name another to=.")
    (held := FileLock(staging / _LOCK)).acquire()
    return held


def _fill(folder: Path, contents: Path) -> None:
    """Without its config.json no tool takes a folder for a model, so that comes last."""
    names = sorted((file.name for file in contents.iterdir()), key="config.json".__eq__)
    try:
        for name in names:
            (contents / name).rename(folder / name)
        flush(folder)
    except BaseException:
        for name in names:
            (folder / name).unlink(missing_ok=True)
        raise
