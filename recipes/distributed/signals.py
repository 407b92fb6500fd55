"""Lets a run stop at a moment of its own choosing."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# SLURM sends SIGUSR1 ahead of a job's time limit, if the job asks for it. submitit asks for SIGUSR2.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_held_back: set[int] = set()  # the signals that a StopRequest has taken in the place of their handlers


class StopRequest:
    """A context manager inside which a stop signal only sets `is_requested`. A second Ctrl-C interrupts at once.

    Other signals may come twice without meaning more, from a scheduler and through a launcher.
    """

    def __init__(self) -> None:
        self.is_requested = False
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> StopRequest:
        if threading.current_thread() is threading.main_thread():
            self._earlier_handlers = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            if handler is None:  # C code had set it, and Python cannot put such a handler back
                handler = signal.SIG_DFL
            signal.signal(number, handler)

    def _handle(self, number: int, frame: object) -> None:
        """Note that a stop was asked for, or raise KeyboardInterrupt if this is a Ctrl-C and one was already."""
        if self.is_requested and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.is_requested = True
        _held_back.add(number)


def hand_signal_to_submitit() -> None:
    """Raise again the SIGUSR2 that a StopRequest held back, so that submitit's handler requeues the job or ends it.

    Call this once the run is saved.
    """
    if signal.SIGUSR2 in _held_back and "SUBMITIT_EXECUTOR" in os.environ:
        _held_back.clear()
        signal.raise_signal(signal.SIGUSR2)


@contextmanager
def ignoring_sigterm_when(condition: Callable[[], bool]) -> Iterator[None]:
    """Ignore a SIGTERM that comes while `condition` holds. Any other SIGTERM has its usual effect."""
    usual = signal.getsignal(signal.SIGTERM)
    if usual is None or threading.current_thread() is not threading.main_thread():
        yield  # Python can neither set a handler outside the main thread, nor put back one that C code has set
        return

    def handle(number: int, frame: FrameType | None) -> None:
        if condition():
            return
        if callable(usual):
            usual(number, frame)
        else:
            signal.signal(number, usual)
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)
