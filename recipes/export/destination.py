"""The folder or file in `to=`. It appears whole or not at all, and never replaces existing files."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from recipes.core.errors import UserError
from recipes.run_folder.durable import PARTIAL, explaining_disk_trouble, flush, publish_file

_STAGING_PREFIX = ".export."
_LOCK_FILE = "lock"


def check_free(to: Path) -> None:
    """Raise a `UserError` unless `to` is a new path, or a folder that holds nothing but staging folders."""
    try:
        is_folder = to.is_dir()
        if is_folder:
            is_taken = any(not entry.name.startswith(_STAGING_PREFIX) for entry in to.iterdir())
        else:
            is_taken = to.exists()
    except OSError as error:
        raise UserError(f"cannot write to {to}: {error.strerror}. Name another to=.") from None

    if is_taken and is_folder:
        raise UserError(f"{to} holds files already. Name a new or empty folder with to=.")
    if is_taken:
        raise UserError(f"{to} exists already. Name a new or empty folder with to=.")


def check_file_is_free(path: Path) -> None:
    """Raise a `UserError` if anything has the path that a file of the export is to have."""
    if os.path.lexists(path):
        raise UserError(f"the export would write {path}, which exists already. Move that away, or name another to=.")


@contextmanager
def staging_folder(to: Path, bytes_needed: int, *, only_files: Mapping[str, Path] | None = None) -> Iterator[Path]:
    """Yield a temporary folder on the disk of `to`, and move it to `to` if the block succeeds. Otherwise leave nothing.

    With `only_files`, just the files of those names are moved, each to its path: `to`, or one beside it. If `to` is a
    folder already, it may be a mount point or the current folder, so it is filled and not replaced.
    """
    fills_existing_folder = to.is_dir()
    parent = to if fills_existing_folder else to.parent
    new_folders = [path for path in (parent, *parent.parents) if not path.exists()]
    staging = parent / f"{_STAGING_PREFIX}{uuid.uuid4().hex[:8]}{PARTIAL}"
    lock = None
    try:
        _delete_abandoned_staging(parent)
        lock = _create_and_lock(staging, to, bytes_needed)
        contents = staging / "contents"
        contents.mkdir()
        with explaining_disk_trouble(staging, named=to, advice="Make room or name another to=. Nothing was kept."):
            yield contents

            for file in contents.iterdir():
                flush(file)
            check_free(to)
            if fills_existing_folder:
                _move_files(contents, _paths_in(to, contents))
            elif only_files:
                _move_files(contents, only_files)
            else:
                publish_file(contents, to)
    finally:
        if lock:
            lock.release()
        shutil.rmtree(staging, ignore_errors=True)
        for path in new_folders:
            with suppress(OSError):  # a folder that holds the finished export is not empty, and stays
                path.rmdir()


def _delete_abandoned_staging(parent: Path) -> None:
    """Delete the staging folders that killed exports left in `parent`. A running export holds its folder's lock."""
    for lock_file in parent.glob(f"{_STAGING_PREFIX}*{PARTIAL}/{_LOCK_FILE}"):
        with suppress(OSError), FileLock(lock_file, blocking=False):
            shutil.rmtree(lock_file.parent)


def _create_and_lock(staging: Path, to: Path, bytes_needed: int) -> FileLock:
    """Create the staging folder, check that its disk has room, and return the held lock that marks it as in use."""
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise UserError(f"cannot write to {to}: {error.strerror}. Name another to=.") from None

    free = shutil.disk_usage(staging).free
    if free < bytes_needed:
        raise UserError(
            f"the export needs {bytes_needed / 1e9:.1f} GB, and {to} has {free / 1e9:.1f} GB. Name another to=."
        )
    lock = FileLock(staging / _LOCK_FILE)
    lock.acquire()
    return lock


def _paths_in(target: Path, source: Path) -> dict[str, Path]:
    """Return the path in the folder `target` of each file in `source`, by its name.

    config.json comes last, since no tool takes a folder without it for a model.
    """
    names = [file.name for file in source.iterdir()]
    names.sort(key=lambda name: name == "config.json")
    return {name: target / name for name in names}


def _move_files(source: Path, paths: Mapping[str, Path]) -> None:
    """Move the named files of the folder `source` to their paths. If that is interrupted, delete the moved files."""
    for path in paths.values():
        check_file_is_free(path)
    try:
        for name, path in paths.items():
            (source / name).rename(path)
        for folder in {path.parent for path in paths.values()}:
            flush(folder)
    except BaseException:
        for path in paths.values():
            path.unlink(missing_ok=True)
        raise
