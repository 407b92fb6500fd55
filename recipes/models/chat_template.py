"""A chat template is a program that comes with a model, and it may never end."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import ClassVar

from recipes.core.errors import UserError

MAX_SECONDS = 2  # of the processor's time, for one chat; real templates take a thousandth of that
_SECONDS_BETWEEN_LOOKS = 0.05


class _Overdue(BaseException):
    """Passes by those who take any `Exception` for the template's refusal of one row."""


class TimeLimit:
    """Around one rendering, of a template that so many lines were put before. Only the main thread gets signals."""

    is_watched: ClassVar[bool] = False
    current: ClassVar[TimeLimit | None] = None

    def __init__(self, lines_of_ours: int = 0) -> None:
        self._lines_of_ours = lines_of_ours
        self.first_seen: float | None = None  # in the processor's time

    def __enter__(self) -> None:
        self._own_watch = None if TimeLimit.is_watched else watching_templates()
        if self._own_watch:
            self._own_watch.__enter__()
        if threading.current_thread() is threading.main_thread():
            TimeLimit.current = self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if TimeLimit.current is self:
            TimeLimit.current = None
        if self._own_watch:
            self._own_watch.__exit__(None, None, None)
        if isinstance(error, _Overdue):
            line = error.args[0] - self._lines_of_ours
            where = f", and was at its line {line}" if line > 0 else ""
            raise UserError(
                f"the chat template ran for over {MAX_SECONDS} s on one chat{where}. "
                "Look for a loop that is too long, or name another template with model.chat_template=."
            ) from None


@contextmanager
def watching_templates() -> Iterator[None]:
    """Keep the timer running. Around many renderings, it spares each the cost of setting one."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual, TimeLimit.is_watched = signal.signal(signal.SIGVTALRM, _look), True
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_LOOKS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)
        TimeLimit.is_watched = False


def _look(_: int, frame: FrameType | None) -> None:
    """The timer counts other threads too, so this thread's own time decides."""
    limit = TimeLimit.current
    if limit is None:
        return
    if limit.first_seen is None:
        limit.first_seen = time.thread_time()
    elif time.thread_time() - limit.first_seen > MAX_SECONDS:
        raise _Overdue(_line(frame))


def _line(frame: FrameType | None) -> int:
    while frame and "__jinja_template__" not in frame.f_globals:
        frame = frame.f_back
    return frame.f_globals["__jinja_template__"].get_corresponding_lineno(frame.f_lineno or 0) if frame else 0
