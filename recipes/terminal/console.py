"""Prints messages for the user, and diverts the libraries' output to `logs/`."""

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

STDOUT = 1
STDERR = 2
# This environment variable has the path of the `tunewright` script, if that started the command. Ranks inherit it.
SCRIPT_VARIABLE = "TUNEWRIGHT_SCRIPT"
# Control characters, and characters that turn the direction of text, break its line, or stand for an undecodable byte.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

# Markup is off, so that brackets in a path or a row are shown as they are.
console = Console(markup=False, emoji=False, highlight=False)
_errors = Console(markup=False, emoji=False, highlight=False, stderr=True)


def plain(text: object, style: str = "") -> Text:
    """Return text that may come from the user in a form that is safe to print: no secrets and no control characters."""
    return Text(escape_control_characters(hide_in_text(str(text))), style=style)


def escape_control_characters(text: str) -> str:
    """Return the text with each control character replaced by its Python escape, so that no terminal obeys it."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def say(text: object, style: str = "") -> None:
    """Print a line without breaking it, so that a path or a command can be copied."""
    console.print(plain(text, style), soft_wrap=True)


def warn(text: object) -> None:
    """Print a line that begins with "warning:" on standard output."""
    console.print(Text("warning: ", style="yellow") + plain(text), soft_wrap=True)


def aside(text: object) -> None:
    """Print a dim remark on standard error, so that it stays out of output that may be piped on."""
    _errors.print(plain(text, "dim"), soft_wrap=True)


def show_error(error: object) -> None:
    """Print "error:" and the message on standard error, with the message's further lines indented."""
    message = str(error).replace("\n", "\n  ")
    _errors.print(Text("error: ", style="bold red") + plain(message), soft_wrap=True)


def command_line(command: str, *arguments: str) -> str:
    """Return a shell line that the user can copy to run another of our commands, or a Python file.

    The line starts the command the way this one was started: through the `tunewright` script, or through Python.
    """
    script = os.environ.get(SCRIPT_VARIABLE)
    if script:
        words = [_name_to_type("tunewright", Path(script).absolute()), command]
    elif command.endswith(".py"):
        words = [_name_to_type("python", Path(sys.executable)), command]
    elif current_folder_hides_our_packages():
        words = [_name_to_type("python", Path(sys.executable)), "-m", "tunewright", command]
    else:
        words = [_name_to_type("python", Path(sys.executable)), "-m", f"recipes.{command}"]
    return shlex.join([*words, *arguments])


def current_folder_hides_our_packages() -> bool:
    """Return whether `python -m recipes.COMMAND` would import a user's `recipes` or `plugins` in place of ours."""
    if Path("tunewright/__init__.py").is_file():  # a checkout
        return False
    return any(Path(f"{name}.py").is_file() or Path(name, "__init__.py").is_file() for name in ("recipes", "plugins"))


def _name_to_type(name: str, program: Path) -> str:
    """Return what starts `program` in the user's shell: its bare `name` if its environment is active, or its path."""
    on_path = shutil.which(name)
    if on_path is not None and Path(on_path).parent == program.parent:
        return name
    environment = program.parent.parent
    if environment.is_relative_to(Path.cwd()):
        return str(program.relative_to(Path.cwd()))
    return str(program)


def spell_out_unprintable() -> None:
    """Make standard output print the code of a letter that it cannot encode, as in a path, rather than end the run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def exit_now(code: int) -> NoReturn:
    """End the process at once, without clean-up. An orderly exit could wait for ranks that are waiting for this one."""
    console.show_cursor()
    _flush()
    os._exit(code)


@contextmanager
def divert_to_log(log: Path, *descriptors: int, speaks: bool = True) -> Iterator[None]:
    """Append what is written to these file descriptors to `log`, whether Python or native code writes it.

    Our own errors still reach the terminal. With `speaks`, so do our other messages.
    """
    _flush()
    originals = {descriptor: os.dup(descriptor) for descriptor in descriptors}
    kept_on_terminal: dict[Console, int] = {}
    if STDERR in originals:
        kept_on_terminal[_errors] = originals[STDERR]
    if STDOUT in originals and speaks:
        kept_on_terminal[console] = originals[STDOUT]

    try:
        for output, original in kept_on_terminal.items():
            output.file = os.fdopen(original, "w", encoding=output.encoding, errors="backslashreplace", closefd=False)
        with log.open("ab") as file:
            for descriptor in descriptors:
                os.dup2(file.fileno(), descriptor)
        yield
    finally:
        _flush()
        for output in kept_on_terminal:
            output.file = None  # type: ignore[assignment]  # back to following sys.stdout and sys.stderr
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
