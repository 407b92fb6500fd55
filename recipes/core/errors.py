"""The two ways a run can fail, and the means to report several mistakes at once."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

DIVERGED = "training diverged"  # opens such an error. Ranks tell each other only its words
# A user's function that calls `sys.exit` has failed too. It must not end the run as if all were well.
USER_CODE_FAILURES = (Exception, SystemExit)


class TunewrightError(Exception):
    """An error whose message is complete without a traceback."""

    exit_code = 1


class UserError(TunewrightError):
    """One or more mistakes in what was asked for. Each names its fix."""

    exit_code = 2

    @property
    def problems(self) -> tuple[str, ...]:
        return self.args

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        listed = (problem.replace("\n", "\n  ") for problem in self.problems)
        return f"{len(self.problems)} problems:\n- " + "\n- ".join(listed)


class RunError(TunewrightError):
    """A failure after a valid run had started."""


class DiskError(RunError):
    """The disk is full, or takes no more."""


class Interrupted(TunewrightError):
    """Ctrl-C or SIGTERM, as the ranks tell each other of it."""

    exit_code = 130

    def __str__(self) -> str:
        if self.args:
            return " ".join(self.args)
        return "interrupted. The same command, without fresh=true, continues from any checkpoint."


class Problems:
    """Gathers the mistakes that independent checks find, so that the user sees them together."""

    def __init__(self) -> None:
        self._found: list[str] = []

    def add(self, problems: Iterable[str]) -> None:
        self._found.extend(problems)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Keep the problems of a `UserError` that the block raises, and go on after the block."""
        try:
            yield
        except UserError as error:
            self.add(error.problems)

    def raise_if_any(self) -> None:
        """Raise one `UserError` with all the distinct problems, if any was found."""
        if self._found:
            raise UserError(*dict.fromkeys(self._found))


def did_you_mean(word: str, options: Iterable[str]) -> str:
    """Return " Did you mean OPTION?" for the option closest to a word, or an empty string if none is close."""
    close = difflib.get_close_matches(word, list(options), n=1)
    if not close:
        return ""
    return f" Did you mean {close[0]}?"


def first_line(error: BaseException | str) -> str:
    """Return the first line of an error's message, which may run to paragraphs, or its type's name if it has none."""
    for line in str(error).splitlines():
        if line.strip():
            return line.strip()
    return type(error).__name__


def described(error: BaseException) -> str:
    """Return the error's type and first line, as in `KeyError: 'answer'`."""
    if isinstance(error, SystemExit):
        return f"a call of sys.exit({error.code!r})"
    return f"{type(error).__name__}: {first_line(error)}"


def is_lack_of_memory(error: BaseException) -> bool:
    """Return whether an error says that memory ran out. Only torch's own CUDA allocator has a class for that."""
    words = ("out of memory", "ALLOC_FAILED", "can't allocate memory")
    is_said = isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    return is_said or type(error).__name__ == "OutOfMemoryError"


def missing_path(key: str, path: str) -> str:
    """Return the message for a key whose path does not exist, with the closest name in that path's folder."""
    parent = Path(path).parent
    names = [entry.name for entry in parent.iterdir()] if parent.is_dir() else []
    close = difflib.get_close_matches(Path(path).name, names, n=1)
    if "${" in path:
        fix = f"A path is taken as typed. For Hydra to fill it in, quote it twice: '{key}=\"{path}\"'"
    elif close:
        fix = f"Did you mean {parent / close[0]}?"
    else:
        fix = "Check the path."
    if Path(path).is_absolute():
        return f"{key}={path} does not exist. {fix}"
    return f"{key}={path} does not exist in {Path.cwd()}. {fix}"
