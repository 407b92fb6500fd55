"""Answers batches of prompts on several devices at once, each in a process that has its own copy of the model.

Threads would not help, since generation keeps one Python interpreter busy with kernel launches.
"""

from __future__ import annotations

import functools
import logging
import os
import pickle
from collections.abc import Callable, Generator, Iterable
from concurrent.futures.process import BrokenProcessPool
from typing import TYPE_CHECKING, Any

import cloudpickle

from recipes.core.errors import RunError
from recipes.core.run import Placement
from recipes.distributed.spawn import device_environment
from recipes.system.cpu import cores_for_each
from recipes.system.garbage import collect_seldom
from recipes.system.memory import give_back_freed_memory
from recipes.system.workers import Item, Result, in_workers
from recipes.terminal.console import aside

if TYPE_CHECKING:
    from recipes.inference.models import Models, Side


def answer_batches(
    models: Models,
    side: Side,
    answer: Callable[[Any, Item], Result],
    batches: Iterable[Item],
    replicas: tuple[Placement, ...],
) -> Generator[Result]:
    """Yield `answer(model, batch)` for each batch, in order.

    One worker process answers on each placement in `replicas`. If there are none, this process answers.
    """
    if not replicas:
        for batch in batches:
            yield _answer_with(models, side, answer, batch)
        return

    aside(f"note: {len(replicas)} processes answer side by side, on {replicas[0].label}")
    models.unload()
    # The job is passed as bytes, so that a worker imports torch only after it has been given its device.
    job = cloudpickle.dumps(functools.partial(_answer_with, models, side, answer))
    try:
        yield from in_workers(functools.partial(_start_replica, job, replicas), batches, len(replicas), "spawn")
    except BrokenProcessPool:
        raise RunError(
            "a process that answers prompts was killed, perhaps for want of memory. Try devices=1."
        ) from None


def _answer_with(models: Models, side: Side, answer: Callable[[Any, Item], Result], batch: Item) -> Result:
    """Return `answer(model, batch)` for the base or the tuned model, which is loaded on first use."""
    with models.using(side) as model:
        result = answer(model, batch)
    give_back_freed_memory()  # the next batch has other shapes, and would reuse little of it
    return result


def _start_replica(job: bytes, replicas: tuple[Placement, ...], number: int) -> Callable[[Any], Any]:
    """Set up a new worker process, and return the function with which it answers a batch.

    The worker sees only its own GPU, and so loads the model there.
    """
    os.environ.update(device_environment(replicas[number]))
    os.environ.setdefault("OMP_NUM_THREADS", str(cores_for_each(len(replicas))))
    os.dup2(2, 1)  # send output to standard error, since standard output may hold the command's JSON
    logging.getLogger("DeepSpeed").disabled = True
    collect_seldom()
    return pickle.loads(job)
