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

Answers = dict[int, dict[str, Any]]  # by a row's index in its window


class Journal:
    """A file whose first line is a job's digest, and whose other lines each hold one batch's answers as JSON."""

    def __init__(self, path: Path, file: IO[bytes], job_digest: str) -> None:
        """Keep the intact answers in `file` if they belong to this job, and otherwise start the file afresh."""
        self._path = path
        self._file = file
        self.notes: list[str] = []

        heading = f"{job_digest}\n".encode()
        file.seek(0)
        first_line = file.readline()
        if first_line == heading:
            intact_bytes = sum(len(line) for line in itertools.takewhile(_is_intact, file))
            file.truncate(len(heading) + intact_bytes)
            answered = self.count_answers()
            if answered:
                self.notes.append(f"going on after {answered:,} rows")
        else:
            file.truncate(0)
            self._write(heading)
            if first_line:
                self.notes.append("an unfinished prediction of other rows, weights or settings is replaced")

    def windows(self) -> Generator[Answers]:
        """Yield the answers in the file, joined into one dictionary for each window of rows."""
        with self._path.open("rb") as file:
            file.readline()  # the job's digest
            batches = (json.loads(line) for line in file)
            for _, window_batches in itertools.groupby(batches, key=lambda batch: batch["window"]):
                answers = {}
                for batch in window_batches:
                    for index, answer in batch["answers"].items():
                        answers[int(index)] = answer
                yield answers

    def count_answers(self) -> int:
        """Return how many rows have a result in the file."""
        return sum(len(answers) for answers in self.windows())

    def add(self, window: int, answers: Mapping[int, Mapping[str, Any]]) -> None:
        """Append one batch's answers, for rows of the window with that number."""
        self._write(json.dumps({"window": window, "answers": answers}).encode() + b"\n")

    def _write(self, line: bytes) -> None:
        """Append a line and flush it, so that it survives a kill of this process."""
        self._file.write(line)
        self._file.flush()


@contextmanager
def opened_journal(to: Path, job_digest: str) -> Iterator[Journal]:
    """Lock and yield the journal for the output file `to`. Delete it if the block succeeds, and keep it otherwise."""
    path = to.with_name(f".{to.name}.answers{PARTIAL}")
    lock_file = to.with_name(f".{to.name}.lock")
    try:
        with FileLock(lock_file, blocking=False), path.open("a+b") as file:
            yield Journal(path, file, job_digest)
            path.unlink()
            lock_file.unlink(missing_ok=True)
    except Timeout:
        raise UserError(f"another process is writing {to}. Wait for it, or name another to=.") from None


def _is_intact(line: bytes) -> bool:
    """Return whether a line of answers is complete. A kill may cut the last line short, and a power cut leave zeros."""
    return line.endswith(b"}\n") and b"\0" not in line
