"""A `map` over worker processes, in order and in bounded memory. The workers end when their parent does."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, Literal, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_POLL_SECONDS = 0.2
_work: Callable[[Any], Any]
# Held whenever a worker is not at work, since it may then be sending a result. If it ended in the middle of one, its
# parent would wait for the rest.
_must_not_end = threading.Lock()


def in_workers(
    make_work: Callable[[int], Callable[[Item], Result]],
    items: Iterable[Item],
    count: int,
    start_method: Literal["fork", "spawn"],
) -> Generator[Result]:
    """Yield each item's result. Each worker calls `make_work` once, with its own number, and then what that returns.

    Raises `BrokenProcessPool` if a worker is killed. If the caller stops early, the workers drop what they are doing.
    """
    context = multiprocessing.get_context(start_method)
    numbers, is_abandoned = context.SimpleQueue(), context.RawValue("b", False)
    for number in range(count):
        numbers.put(number)
    pool = ProcessPoolExecutor(count, context, _start_worker, (make_work, numbers, is_abandoned, os.getpid()))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # forks use no thread's locks
                pending.append(pool.submit(_do, item))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BaseException:
        is_abandoned.value = True
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(make_work: Callable[[int], Any], numbers: Any, is_abandoned: Any, parent: int) -> None:
    global _work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _must_not_end.acquire()
    threading.Thread(target=_end_when_unwanted, args=[is_abandoned, parent], daemon=True).start()
    _work = make_work(numbers.get())


def _end_when_unwanted(is_abandoned: Any, parent: int) -> None:
    while os.getppid() == parent:
        if is_abandoned.value and _must_not_end.acquire(blocking=False):
            break
        time.sleep(_POLL_SECONDS)
    os._exit(1)


def _do(item: Any) -> Any:
    _must_not_end.release()
    try:
        return _work(item)
    finally:
        _must_not_end.acquire()
