"""Keeps what a command writes as private as the files that it reads.

The process's umask does that, so it also holds for what libraries and child processes write.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_outer_umasks: list[int] = []


@contextmanager
def restoring_umask() -> Iterator[None]:
    """Around a command, so that one's private rows do not change what its caller writes afterwards."""
    _outer_umasks.append(current_umask())
    try:
        yield
    finally:
        os.umask(_outer_umasks.pop())


@contextmanager
def usual_umask() -> Iterator[None]:
    """Around the writing of what holds no rows and may be shared, such as a download."""
    with restoring_umask():
        os.umask(_outer_umasks[0])
        yield


def keep_as_private_as(files: Iterable[Path]) -> None:
    """From now on, create nothing that someone may read who may not read all of these files."""
    closed = 0
    for file in files:
        with suppress(OSError):  # whoever reads a missing file says so
            closed |= _closed_to(file.stat())
    os.umask(current_umask() | closed)


def current_umask() -> int:
    umask = os.umask(0o077)  # setting it is the only way to read it
    os.umask(umask)
    return umask


def _closed_to(file: os.stat_result) -> int:
    if file.st_mode & stat.S_IROTH:
        return 0
    if file.st_mode & stat.S_IRGRP and file.st_gid == os.getegid():  # a new file gets this process's group
        return stat.S_IRWXO
    return stat.S_IRWXO | stat.S_IRWXG
