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
_BLOCK_BYTES = 1 << 22
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EACCES, errno.EIO)
# safetensors, torch and NumPy report a failed write in words of their own.
_FAILED_WRITE = re.compile(
    r"\(os error \d+\)|file write failed|unexpected pos \d+ vs|StreamWriter failed|and \d+ written"
)
_ADVICE_FOR_A_RUN = (
    "Earlier checkpoints are unharmed. Make room or mend the disk, and the same command continues from there."
)


def write_whole(path: Path, text: str | bytes) -> None:
    """Replace a file in one step, so that a reader never sees half of it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    content = text.encode() if isinstance(text, str) else text
    try:
        partial.write_bytes(content)
        publish_file(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def exists_on_shared_disk(path: Path) -> bool:
    """Return whether a path exists that another node may have just made.

    NFS remembers for up to a minute that a name was missing, or what it stood for, until its folder is opened.
    """
    for folder in reversed(path.absolute().parents):
        with suppress(OSError):
            os.scandir(folder).close()
    return path.exists()


def publish_file(partial: Path, path: Path) -> None:
    """Give a finished file its name, once its content is on the disk."""
    flush(partial)
    partial.replace(path)
    flush(path.parent)


def publish_folder(partial: Path, folder: Path) -> None:
    """Give a finished folder its name, once all that it holds is on the disk. Any folder of that name is deleted."""
    for path in (*partial.rglob("*"), partial):
        flush(path)
    delete_folder(folder)
    partial.rename(folder)
    flush(folder.parent)


def delete_folder(folder: Path) -> None:
    """Delete a folder. Rename it first, so that a crash cannot leave a half-deleted folder under the old name."""
    renamed = folder.with_name(f".{folder.name}.old{PARTIAL}")
    shutil.rmtree(renamed, ignore_errors=True)
    with suppress(FileNotFoundError):
        folder.rename(renamed)
    shutil.rmtree(renamed, ignore_errors=True)


@contextmanager
def explaining_disk_trouble(
    folder: Path, *, named: Path | None = None, advice: str = _ADVICE_FOR_A_RUN
) -> Iterator[None]:
    """Turn a failure to write in `folder` inside this block into a `DiskError`. Other errors pass unchanged.

    The message calls the place `named`, if that is given, and ends with `advice`.
    """
    try:
        yield
    except Exception as error:
        if getattr(error, "errno", None) not in _DISK_ERRORS and not _FAILED_WRITE.search(str(error)):
            raise
        file = getattr(error, "filename", None)
        if file and not Path(os.fsdecode(file)).resolve().is_relative_to(folder.resolve()):
            raise
        cause = getattr(error, "strerror", None) or "the disk is full, or takes no more"
        raise DiskError(f"cannot write in {named or folder}: {cause}. {advice}") from error


def blocks_of(path: Path) -> Iterator[bytes]:
    """Yield a file block by block, and tell the watchdog of each, so that minutes of reading are no stall."""
    with path.open("rb") as file:
        for block in iter(lambda: file.read(_BLOCK_BYTES), b""):
            pulse()
            yield block


def flush(path: Path) -> None:
    """Wait until a file, or the list of a folder's entries, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno in _DISK_ERRORS:  # some file systems just cannot flush a folder
            raise
    finally:
        os.close(descriptor)
