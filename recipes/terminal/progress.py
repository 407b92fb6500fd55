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
_Display = Callable[[str, float | None], None]
_display: ContextVar[_Display | None] = ContextVar("display", default=None)


@contextmanager
def busy(activity: str, *, shown: bool = True) -> Iterator[None]:
    """A terminal is left as it was. A log gets a line now and then."""
    with ExitStack() as stack:
        if shown and console.is_terminal:
            live = Live(Spinner("dots", activity), console=console, transient=True, redirect_stderr=False)
            stack.callback(_display.reset, _display.set(_bar(stack.enter_context(live))))
        elif shown:
            stack.callback(_display.reset, _display.set(_lines()))
        yield


def report_progress(text: str, share: float | None = None) -> None:
    if display := _display.get():
        display(text, share)


def _bar(live: Live) -> _Display:
    def display(text: str, share: float | None) -> None:
        line = Table.grid(padding=(0, 1))
        line.add_row(ProgressBar(None if share is None else 1, share or 0, width=30), plain(_worded(text, share)))
        live.update(line)

    return display


def _lines() -> _Display:
    last = time.monotonic()

    def display(text: str, share: float | None) -> None:
        nonlocal last
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            say(_worded(text, share))
            last = time.monotonic()

    return display


def _worded(text: str, share: float | None) -> str:
    return text if share is None else f"{share:.0%} {text}"
