"""Lets a run stop at a moment of its own choosing."""

from __future__ import annotations

import signal
import threading
from typing import Any

# SLURM sends SIGUSR1 ahead of a job's time limit, if the job asks for it.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class StopRequest:
    """While it is entered, a signal only sets `is_made`. A second Ctrl-C interrupts at once.

    Other signals may come twice without meaning more, from a scheduler and through a launcher.
    """

    def __init__(self) -> None:
        self.is_made = False
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> StopRequest:
        if threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: object) -> None:
        if self.is_made and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.is_made = True
