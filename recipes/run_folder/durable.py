"""Files and folders that appear whole or not at all, also after a power cut."""

from __future__ import annotations

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from recipes.core.errors import DiskError
from recipes.distributed.watchdog import pulse

PARTIAL = ".partial"
_BLOCK = 1 << 22
_OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EACCES, errno.EIO)
# safetensors, torch and NumPy report a failed write in words of their own.
_IN_WORDS = re.compile(r"\(os error \d+\)|file write failed|unexpected pos \d+ vs|StreamWriter failed|and \d+ written")
_FOR_A_RUN = "Earlier checkpoints are unharmed. Make room or mend the disk, and the same command continues from there."


def write_whole(path: Path, text: str | bytes) -> None:
    """Replace a file in one step, so that a reader never sees half of it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        partial.write_bytes(text.encode() if isinstance(text, str) else text)
        publish_file(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def look_again(path: Path) -> bool:
    """Whether it exists, for a path that another node has just made.

    NFS remembers for up to a minute that a name was missing, or what it stood for, until its folder is opened.
    """
    for folder in reversed(path.absolute().parents):
        with suppress(OSError):
            os.scandir(folder).close()
    return path.exists()


def publish_file(partial: Path, path: Path) -> None:
    flush(partial)
    partial.replace(path)
    flush(path.parent)


def publish(partial: Path, folder: Path) -> None:
    """Give a finished folder its name, once all that it holds is on the disk."""
    for path in (*partial.rglob("*"), partial):
        flush(path)
    discard(folder)
    partial.rename(folder)
    flush(folder.parent)


def discard(folder: Path) -> None:
    """It loses its name first, so that nobody finds half of it."""
    doomed = folder.with_name(f".{folder.name}.old{PARTIAL}")
    shutil.rmtree(doomed, ignore_errors=True)
    with suppress(FileNotFoundError):
        folder.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)


@contextmanager
def explaining_disk_trouble(folder: Path, *, named: Path | None = None, advice: str = _FOR_A_RUN) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if getattr(error, "errno", None) not in _OF_THE_DISK and not _IN_WORDS.search(str(error)):
            raise
        file = getattr(error, "filename", None)
        if file and not Path(os.fsdecode(file)).resolve().is_relative_to(folder.resolve()):
            raise
        cause = getattr(error, "strerror", None) or "the disk is full, or takes no more"
        raise DiskError(f"cannot write in {named or folder}: {cause}. {advice}") from error


def blocks_of(path: Path) -> Iterator[bytes]:
    """For a digest of a file that may take minutes to read, which is then no stall."""
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            pulse()
            yield block


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno in _OF_THE_DISK:  # some file systems just cannot flush a folder
            raise
    finally:
        os.close(descriptor)
