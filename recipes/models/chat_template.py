"""A chat template is a program that comes with a model, and it may never end."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from recipes.core.errors import UserError

MAX_SECONDS = 2  # of the processor's time, for one chat; real templates take a thousandth of that


class _Overdue(BaseException):
    """Passes by those who take any `Exception` for the template's refusal of one row."""


@contextmanager
def time_limit(lines_of_ours: int = 0) -> Iterator[None]:
    """Around one rendering, of a template that so many lines were put before. Only the main thread gets signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    began = time.thread_time()

    def check(_: int, frame: FrameType | None) -> None:
        if time.thread_time() - began > MAX_SECONDS:  # the timer counts other threads too
            raise _Overdue(_line(frame) - lines_of_ours)

    usual = signal.signal(signal.SIGVTALRM, check)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_SECONDS, 0.1)
    try:
        yield
    except _Overdue as overdue:
        where = f", and was at its line {overdue.args[0]}" * (overdue.args[0] > 0)
        raise UserError(
            f"the chat template ran for over {MAX_SECONDS} s on one chat{where}. "
            "Look for a loop that is too long, or name another template with model.chat_template=."
        ) from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)


def _line(frame: FrameType | None) -> int:
    while frame and "__jinja_template__" not in frame.f_globals:
        frame = frame.f_back
    return frame.f_globals["__jinja_template__"].get_corresponding_lineno(frame.f_lineno or 0) if frame else 0
