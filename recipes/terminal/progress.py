"""What is shown during a wait: a spinner, which becomes a bar once the work can say how far it is."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table

from recipes.terminal.console import console, plain, say

_SECONDS_BETWEEN_LINES = 30
_Display = Callable[[str, float | None], None]  # takes the arguments of `report_progress`
_display: ContextVar[_Display | None] = ContextVar("display", default=None)


@contextmanager
def busy(activity: str, *, shown: bool = True) -> Iterator[None]:
    """Show that `activity` is going on during this block, along with any progress that `report_progress` is given.

    A terminal gets a spinner or a bar, which is erased at the end. Other output, such as a log, gets a line of
    progress now and then.
    """
    if not shown:
        yield
        return

    with ExitStack() as stack:
        if console.is_terminal:
            live = Live(Spinner("dots", activity), console=console, transient=True, redirect_stderr=False)
            stack.enter_context(live)
            display = _bar_display(live)
        else:
            display = _line_display()
        token = _display.set(display)
        stack.callback(_display.reset, token)
        yield


def report_progress(text: str, share: float | None = None) -> None:
    """Tell the enclosing `busy` block, if any, how far the work is: in words, and if known as a share from 0 to 1."""
    display = _display.get()
    if display:
        display(text, share)


def _bar_display(live: Live) -> _Display:
    """Return a function that shows progress as a bar in `live`. The bar pulses if the share done is not known."""

    def display(text: str, share: float | None) -> None:
        bar = ProgressBar(total=None, width=30)
        if share is not None:
            bar.update(completed=share, total=1)
        line = Table.grid(padding=(0, 1))
        line.add_row(bar, plain(_with_percentage(text, share)))
        live.update(line)

    return display


def _line_display() -> _Display:
    """Return a function that prints progress as a line, at most once in `_SECONDS_BETWEEN_LINES`."""
    last_printed = time.monotonic()

    def display(text: str, share: float | None) -> None:
        nonlocal last_printed
        if time.monotonic() - last_printed > _SECONDS_BETWEEN_LINES:
            say(_with_percentage(text, share))
            last_printed = time.monotonic()

    return display


def _with_percentage(text: str, share: float | None) -> str:
    """Return the text, after the share as a percentage if there is one."""
    if share is None:
        return text
    return f"{share:.0%} {text}"
