"""Spreads the tokenizing over this machine's cores."""

from __future__ import annotations

import gc
import itertools
import multiprocessing
from collections.abc import Callable, Generator, Iterable
from concurrent.futures.process import BrokenProcessPool

from recipes.core.errors import RunError
from recipes.system.cpu import usable_cores
from recipes.system.workers import Item, Result, in_workers

_ITEMS_ALONE = 4  # so few are not worth starting workers for
_MOST_WORKERS = 16  # one reader cannot keep more busy


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result]:
    """The workers are forked, so they start at once and have the tokenizer, templates and all, as it is here."""
    items, workers = iter(items), _worker_count()
    yield from map(work, itertools.islice(items, _ITEMS_ALONE if workers > 1 else None))
    stays_frozen = gc.get_freeze_count() > 0  # by the program that this runs in
    gc.freeze()  # a collection writes to every object, so each process would come to have a copy of all
    try:
        yield from in_workers(lambda _: work, items, workers, "fork")
    except BrokenProcessPool:
        raise RunError("a process that tokenizes the data was killed, perhaps for want of memory.") from None
    finally:
        if not stays_frozen:
            gc.unfreeze()


def _worker_count() -> int:
    if multiprocessing.current_process().daemon:  # which may have no children
        return 1
    return min(_MOST_WORKERS, usable_cores())
