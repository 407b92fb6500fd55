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
_work: Callable[[Any], Any]  # in a worker process, the function that it applies to each item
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
    worker_numbers = context.SimpleQueue()
    for number in range(count):
        worker_numbers.put(number)
    is_abandoned = context.RawValue("b", False)
    pool = ProcessPoolExecutor(count, context, _start_worker, (make_work, worker_numbers, is_abandoned, os.getpid()))

    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            # Python warns of forking a process that has threads, but the workers use none of those threads' locks.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                pending.append(pool.submit(_work_on, item))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BaseException:
        is_abandoned.value = True
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(make_work: Callable[[int], Any], worker_numbers: Any, is_abandoned: Any, parent: int) -> None:
    """Set up a new worker process: its signals, the thread that watches its parent, and its function for items."""
    global _work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _must_not_end.acquire()
    threading.Thread(target=_end_when_unwanted, args=[is_abandoned, parent], daemon=True).start()
    _work = make_work(worker_numbers.get())


def _end_when_unwanted(is_abandoned: Any, parent: int) -> None:
    """End this worker process once its parent has died, or has abandoned the work while the worker is at an item."""
    while os.getppid() == parent:
        if is_abandoned.value and _must_not_end.acquire(blocking=False):
            break
        time.sleep(_POLL_SECONDS)
    os._exit(1)


def _work_on(item: Any) -> Any:
    """Return the result of this worker's function for one item. Only meanwhile may the worker be ended early."""
    _must_not_end.release()
    try:
        return _work(item)
    finally:
        _must_not_end.acquire()
