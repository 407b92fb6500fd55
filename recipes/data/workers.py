"""A `map` over this machine's cores, in order and in bounded memory."""

from __future__ import annotations

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from recipes.core.errors import RunError

Item = TypeVar("Item")
Result = TypeVar("Result")
_ITEMS_ALONE = 4  # so few are not worth starting workers for
_MOST_WORKERS = 16  # one reader cannot keep more busy
_work: Callable[[Any], Any]


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result]:
    """The workers are forked, so they start at once and have the tokenizer, templates and all, as it is here."""
    items, workers = iter(items), _worker_count()
    yield from map(work, itertools.islice(items, _ITEMS_ALONE if workers > 1 else None))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work, os.getpid()))
    pending: deque[Future[Result]] = deque()
    stays_frozen = gc.get_freeze_count() > 0  # by the program that this runs in
    gc.freeze()  # a collection writes to every object, so each process would come to have a copy of all
    try:
        for item in items:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # they use no thread's locks
                pending.append(pool.submit(_do, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise RunError("a process that tokenizes the data was killed, perhaps for want of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)
        if not stays_frozen:
            gc.unfreeze()


def _worker_count() -> int:
    if multiprocessing.current_process().daemon:  # which may have no children
        return 1
    return min(_MOST_WORKERS, len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)


def _start_worker(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _do(item: Any) -> Any:
    return _work(item)
