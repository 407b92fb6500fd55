"""Stops a chat template that runs for too long. A template is a program that comes with a model, and may never end."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import ClassVar

from recipes.core.errors import UserError

MAX_SECONDS = 2  # of CPU time, for one chat; real templates take a thousandth of that
_SECONDS_BETWEEN_CHECKS = 0.05


class _TemplateTimeout(BaseException):
    """A rendering ran out of time, at the template's line `args[0]`.

    This is no `Exception`, because callers take any `Exception` for the template's refusal of one row.
    """


class TimeLimit:
    """A context around one rendering of a chat template, which raises `UserError` after `MAX_SECONDS` of CPU time.

    It has no effect outside the main thread, since only that thread gets signals. `lines_before` is the number of lines
    that we put in front of the model's template, so that the message can give the template's own line number.
    """

    timer_is_running: ClassVar[bool] = False
    current: ClassVar[TimeLimit | None] = None

    def __init__(self, lines_before: int = 0) -> None:
        self._lines_before = lines_before
        self._own_timer: AbstractContextManager[None] | None = None
        self.first_checked_at: float | None = None  # the thread's CPU time when the timer first saw this rendering

    def __enter__(self) -> None:
        if not TimeLimit.timer_is_running:
            self._own_timer = watching_templates()
            self._own_timer.__enter__()
        if threading.current_thread() is threading.main_thread():
            TimeLimit.current = self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if TimeLimit.current is self:
            TimeLimit.current = None
        if self._own_timer:
            self._own_timer.__exit__(None, None, None)
        if not isinstance(error, _TemplateTimeout):
            return

        problem = f"the chat template ran for over {MAX_SECONDS} s on one chat"
        line = error.args[0] - self._lines_before
        if line > 0:
            problem += f", and was at its line {line}"
        raise UserError(
            f"{problem}. Look for a loop that is too long, or name another template with model.chat_template=."
        ) from None


@contextmanager
def watching_templates() -> Iterator[None]:
    """Run the timer that enforces each `TimeLimit`. Around many renderings, this spares each the cost of setting it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    previous_handler = signal.signal(signal.SIGVTALRM, _check_time_limit)
    TimeLimit.timer_is_running = True
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_BETWEEN_CHECKS, _SECONDS_BETWEEN_CHECKS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)
        TimeLimit.timer_is_running = False


def _check_time_limit(signal_number: int, frame: FrameType | None) -> None:
    """Handle the timer's signal: interrupt the current rendering, if there is one and it has run out of time.

    The timer counts the CPU time of other threads too, so this thread's own time decides.
    """
    limit = TimeLimit.current
    if limit is None:
        return
    if limit.first_checked_at is None:
        limit.first_checked_at = time.thread_time()
    elif time.thread_time() - limit.first_checked_at > MAX_SECONDS:
        raise _TemplateTimeout(_template_line(frame))


def _template_line(frame: FrameType | None) -> int:
    """Return the line of the Jinja template that `frame` or one of its callers is running, or 0 if none is."""
    while frame:
        if "__jinja_template__" in frame.f_globals:
            template = frame.f_globals["__jinja_template__"]
            return template.get_corresponding_lineno(frame.f_lineno or 0)
        frame = frame.f_back
    return 0
