"""Decides which jobs the model works on. A job joins the running ones at their next token, if there is room."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import get_args

import torch

from recipes.inference.constraints import OneOfReplies
from recipes.inference.models import Models, Side
from recipes.inference.responder import Responder
from recipes.planning.batching import BatchLimit, batch_prompts
from recipes.serve.errors import as_api_error, server_stopping
from recipes.serve.jobs import Job, Token
from recipes.serve.running import RunningJobs
from recipes.system.memory import give_back_freed_memory

_TOKENS_OF_HEADROOM = 256  # a job starts only if all running replies could still grow by so much
_TOKENS_PER_TURN = 8  # while the tuned and the base model both have jobs
_IDLE_SECONDS = 1.0  # after which the memory of finished jobs goes back to the system


class Scheduler:
    """Starts jobs in the order of their arrival, as far as `limit` allows. Only the thread in `run` uses the model."""

    def __init__(self, models: Models, responder: Responder, limit: BatchLimit, *, can_share: bool) -> None:
        self._models = models
        self._responder = responder
        self._limit = limit
        self._running: dict[Side, RunningJobs] = {side: RunningJobs(can_share=can_share) for side in get_args(Side)}
        self._waiting: deque[Job] = deque()
        self._queue_lock = threading.Condition()  # guards `_waiting` and `_is_closed`
        self._is_closed = False

    def submit(self, job: Job) -> None:
        """Put a job at the end of the queue. Any thread may call this."""
        with self._queue_lock:
            if self._is_closed:
                job.fail(server_stopping())
            else:
                self._waiting.append(job)
                self._queue_lock.notify()

    def cancel(self, job: Job) -> None:
        """End a job, whether it waits or runs. Any thread may call this."""
        job.cancel()
        with self._queue_lock:
            if job in self._waiting:
                self._waiting.remove(job)

    def close(self) -> None:
        """Fail all jobs, and make `run` return after the model's current pass. Any thread may call this."""
        with self._queue_lock:
            self._is_closed = True
            for job in (*self._running_jobs(), *self._waiting):
                job.fail(server_stopping())
            self._queue_lock.notify()

    def run(self) -> None:
        """Work on jobs until `close` is called."""
        while not self._is_closed:
            self._start_jobs()
            for side in self._running:
                self._advance(side)
            if not self._running_jobs():
                self._wait_for_work()

    def _wait_for_work(self) -> None:
        """Return once there is a job. If none comes for a while, give back the memory that earlier ones took."""
        if not self._wait_for_job(_IDLE_SECONDS):
            torch.cuda.empty_cache()
            give_back_freed_memory()
            self._wait_for_job(None)

    def _wait_for_job(self, seconds: float | None) -> bool:
        """Wait for a job or for `close`, for at most so many seconds. Return whether either has come."""
        with self._queue_lock:
            return self._queue_lock.wait_for(lambda: bool(self._waiting) or self._is_closed, seconds)

    def _start_jobs(self) -> None:
        """Start the jobs at the front of the queue that there is room for."""
        starting = self._jobs_with_room()
        self._find_classes([job for job in starting if job.needs_class])
        for job in starting:
            if not job.has_ended:
                with _failing_on_error([job]), self._models.using(job.side) as model:
                    self._running[job.side].start(model, job, self._models.vision)
            with self._queue_lock:  # only now, so that `close` finds the job at any moment
                if job in self._waiting:
                    self._waiting.remove(job)

    def _jobs_with_room(self) -> list[Job]:
        """Return the jobs at the front of the queue that fit beside the running ones."""
        running = self._running_jobs()
        fitting: list[Job] = []
        with self._queue_lock:
            for job in self._waiting:
                if not self._fit_together([*running, *fitting, job], _TOKENS_OF_HEADROOM):
                    break
                fitting.append(job)
        return fitting

    def _find_classes(self, jobs: Sequence[Job]) -> None:
        """Find the likeliest class for each job, in batches, and make that class the job's reply."""
        lengths = {index: len(job.prompt) for index, job in enumerate(jobs)}
        for indices, _ in batch_prompts(lengths, BatchLimit(len(jobs)), max_new_tokens=1, max_positions=None):
            batch = [jobs[index] for index in indices]
            with _failing_on_error(batch), self._models.using("tuned") as model:
                replies = self._responder.replies(model, [job.prompt for job in batch], max_new_tokens=1)
                for job, reply in zip(batch, replies, strict=True):
                    _answer_with_class(job, reply.ids)

    def _advance(self, side: Side) -> None:
        """Generate tokens for one model's running jobs, until one of them ends or other work is due."""
        running = self._running[side]
        self._drop_rows(side)
        if not running.jobs:
            return
        token_numbers = itertools.count(1)
        shares_time = len(running.jobs) < len(self._running_jobs())

        def should_pause() -> bool:
            if shares_time and next(token_numbers) >= _TOKENS_PER_TURN:
                return True
            return bool(self._jobs_with_room()) or not self._fit_together(self._running_jobs(), 0)

        with _failing_on_error(running.jobs), self._models.using(side) as model:
            running.advance(model, should_pause)
        self._drop_rows(side)

    def _drop_rows(self, side: Side) -> None:
        """Free the rows of one model's jobs that have ended, or that have to wait for memory."""
        running = self._running[side]
        kept = [job for job in running.jobs if not job.has_ended]
        other_jobs = [job for job in self._running_jobs() if job.side != side]
        while kept and not self._fit_together([*other_jobs, *kept], 0):
            self._put_back(kept.pop())
        with _failing_on_error(kept):
            running.keep(kept)

    def _put_back(self, job: Job) -> None:
        """Put a running job at the front of the queue. It later goes on from the tokens that it has."""
        with self._queue_lock:
            self._waiting.appendleft(job)

    def _fit_together(self, jobs: Sequence[Job], headroom: int) -> bool:
        """Return whether the jobs may run at once if each grows by `headroom` tokens. One job alone always may."""
        longest = max(job.length for job in jobs)
        return len(jobs) <= self._limit.prompts_per_batch(longest, headroom)

    def _running_jobs(self) -> list[Job]:
        return [job for running in self._running.values() for job in running.jobs]


@contextmanager
def _failing_on_error(jobs: Sequence[Job]) -> Iterator[None]:
    """If the block raises an error, fail these jobs with it and go on, so that the server outlives any request."""
    try:
        yield
    except Exception as error:
        for job in jobs:
            job.fail(as_api_error(error))


def _answer_with_class(job: Job, tokens: Sequence[int]) -> None:
    """Give a job the tokens of its class. If it asks for their probabilities, hold it to those tokens instead."""
    job.needs_class = False
    if job.top_log_probs is not None:
        job.chooser.constraint = OneOfReplies([tokens])
        return
    for token in tokens:
        job.add(Token(token))
