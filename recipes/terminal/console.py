"""What the user sees, and what goes to `logs/` instead."""

from __future__ import annotations

import io
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from rich.console import Console
from rich.text import Text

from recipes.system.secrets import hide_in_text

STDOUT, STDERR = 1, 2
SCRIPT_VARIABLE = "TUNEWRIGHT_SCRIPT"  # its path, if it started this command; ranks inherit that
# With those that turn the direction of the text after them, break its line, or stand for a byte that is no letter.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

# Markup is off, so that brackets in a path or a row are shown as they are.
console = Console(markup=False, emoji=False, highlight=False)
_errors = Console(markup=False, emoji=False, highlight=False, stderr=True)


def plain(text: object, style: str = "") -> Text:
    """Text that may come from the user, with control characters spelt out rather than obeyed."""
    return Text(spelt_out(hide_in_text(str(text))), style=style)


def spelt_out(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def say(text: object, style: str = "") -> None:
    """Print a line without breaking it, so that a path or a command can be copied."""
    console.print(plain(text, style), soft_wrap=True)


def warn(text: object) -> None:
    console.print(Text("warning: ", style="yellow") + plain(text), soft_wrap=True)


def aside(text: object) -> None:
    """For a remark that must stay out of output which may be piped on."""
    _errors.print(plain(text, "dim"), soft_wrap=True)


def show_error(error: object) -> None:
    _errors.print(Text("error: ", style="bold red") + plain(str(error).replace("\n", "\n  ")), soft_wrap=True)


def command_line(command: str, *arguments: str) -> str:
    """Another command to copy, started as this one was, whether or not its environment is active."""
    script = os.environ.get(SCRIPT_VARIABLE)
    name, program = ("tunewright", Path(script).absolute()) if script else ("python", Path(sys.executable))
    if (on_path := shutil.which(name)) is None or Path(on_path).parent != program.parent:
        name = str(program.relative_to(Path.cwd()) if program.parent.parent.is_relative_to(Path.cwd()) else program)
    as_given = script or command.endswith(".py")
    return shlex.join([name, *([command] if as_given else ["-m", f"recipes.{command}"]), *arguments])


def spell_out_unprintable() -> None:
    """A terminal that cannot show a letter of some path should get its code rather than end the run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def exit_now(code: int) -> NoReturn:
    """An orderly exit could wait for ranks that are waiting for this one."""
    console.show_cursor()
    _flush()
    os._exit(code)


@contextmanager
def diverted(log: Path, *descriptors: int, speaks: bool = True) -> Iterator[None]:
    """Append what is written to these file descriptors to `log`, whether Python or native code writes it.

    Our own errors still reach the terminal, and so do our other words if this process speaks.
    """
    _flush()
    originals = {descriptor: os.dup(descriptor) for descriptor in descriptors}
    voices = [
        (voice, originals[fd])
        for voice, fd in ((_errors, STDERR), (console, STDOUT if speaks else None))
        if fd in originals
    ]
    try:
        for voice, original in voices:
            voice.file = os.fdopen(original, "w", encoding=voice.encoding, errors="backslashreplace", closefd=False)
        with log.open("ab") as file:
            for descriptor in descriptors:
                os.dup2(file.fileno(), descriptor)
        yield
    finally:
        _flush()
        for voice, _ in voices:
            voice.file = None  # type: ignore[assignment]  # back to following sys.stdout and sys.stderr
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
