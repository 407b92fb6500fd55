"""The lock that keeps two processes from working in one output folder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from recipes.core.errors import UserError
from recipes.system.permissions import usual_umask


@contextmanager
def locked_folder(folder: Path, lock_name: str, activity: str) -> Iterator[None]:
    """Make the folder if it is missing, and hold its lock. Refuse at once if another process holds the lock.

    `activity` is what that process would be doing, such as "training".
    """
    lock = FileLock(folder / lock_name, blocking=False)
    try:
        with usual_umask():  # other runs lie in the parent too
            folder.resolve().parent.mkdir(parents=True, exist_ok=True)
        folder.resolve().mkdir(exist_ok=True)
        lock.acquire()
    except Timeout:
        message = f"another process is {activity} in {folder}. Wait for it, or name another output_dir=."
        raise UserError(message) from None
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}. Name another output_dir=.") from None

    try:
        yield
    finally:
        lock.release()
