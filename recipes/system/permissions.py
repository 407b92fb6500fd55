"""Keeps what a command writes as private as the files that it reads.

The process's umask does that, so it also holds for what libraries and child processes write.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_outer_umasks: list[int] = []  # the umask at the start of each open `restoring_umask` block, the outermost first


@contextmanager
def restoring_umask() -> Iterator[None]:
    """Restore the process's umask at the end of this block.

    A command runs inside it, so that the command's private rows do not change what its caller writes afterwards.
    """
    _outer_umasks.append(current_umask())
    try:
        yield
    finally:
        os.umask(_outer_umasks.pop())


@contextmanager
def usual_umask() -> Iterator[None]:
    """Use the umask from before the command in this block, for files without rows to protect, such as a download."""
    with restoring_umask():
        os.umask(_outer_umasks[0])
        yield


def keep_as_private_as(files: Iterable[Path]) -> None:
    """Tighten the umask, so that only those who may read all of these files can read what is created from now on."""
    denied = 0
    for file in files:
        with suppress(OSError):  # a missing file is reported by the code that reads it
            denied |= _umask_matching(file.stat())
    os.umask(current_umask() | denied)


def current_umask() -> int:
    """Return the process's umask."""
    umask = os.umask(0o077)  # setting it is the only way to read it
    os.umask(umask)
    return umask


def _umask_matching(file: os.stat_result) -> int:
    """Return the umask that keeps a new file from the group and the other users, if they cannot read this file."""
    if file.st_mode & stat.S_IROTH:
        return 0
    if file.st_mode & stat.S_IRGRP and file.st_gid == os.getegid():  # a new file gets this process's group
        return stat.S_IRWXO
    return stat.S_IRWXO | stat.S_IRWXG
