"""The answers so far, in a hidden file beside the output: a line for each batch, so a kill costs one batch."""

from __future__ import annotations

import itertools
import json
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from recipes.core.errors import UserError
from recipes.run_folder.durable import PARTIAL

Answers = dict[int, dict[str, Any]]  # by a row's place in its window


class Journal:
    def __init__(self, path: Path, file: IO[bytes], job: str) -> None:
        self._path, self._file, self.notes = path, file, list[str]()
        file.seek(0)
        heading, first = f"{job}\n".encode(), file.readline()
        whole = len(heading) + sum(map(len, itertools.takewhile(_is_whole, file))) if first == heading else 0
        file.truncate(whole)
        if not whole:
            self._write(heading)
            self.notes += ["an unfinished prediction of other rows, weights or settings is replaced"] * bool(first)
        elif done := sum(map(len, self.windows())):
            self.notes.append(f"going on after {done:,} rows")

    def windows(self) -> Generator[Answers]:
        with self._path.open("rb") as file:
            lines = map(json.loads, itertools.islice(file, 1, None))
            for _, batches in itertools.groupby(lines, key=lambda line: line["window"]):
                yield {int(at): answer for batch in batches for at, answer in batch["answers"].items()}

    def add(self, window: int, answers: Mapping[int, Mapping[str, Any]]) -> None:
        self._write(json.dumps({"window": window, "answers": answers}).encode() + b"\n")

    def _write(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()


@contextmanager
def opened_journal(to: Path, job: str) -> Iterator[Journal]:
    """It is removed once the work is done."""
    path, lock = (to.with_name(f".{to.name}.{name}") for name in (f"answers{PARTIAL}", "lock"))
    try:
        with FileLock(lock, blocking=False), path.open("a+b") as file:
            yield Journal(path, file, job)
            path.unlink()
            lock.unlink(missing_ok=True)
    except Timeout:
        raise UserError(f"another process is writing {to}. Wait for it, or name another to=.") from None


def _is_whole(line: bytes) -> bool:
    """A kill may cut the last line short, and a power cut may leave zeros."""
    return line.endswith(b"}\n") and b"\0" not in line
