"""Who the ranks are and which failed first, kept in a store that still answers when collectives no longer do."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import psutil

from recipes.core.errors import Interrupted, RunError, TunewrightError, UserError, first_line

_POLL_SECONDS = 0.05
_ERRORS: dict[str, type[TunewrightError]] = {kind.__name__: kind for kind in (UserError, RunError, Interrupted)}


@dataclass(frozen=True)
class Member:
    rank: int
    host: str
    pid: int
    born: float  # with the pid, this tells a process from one in another container with the same host name
    gpu: str | None


class Rendezvous:
    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self.store, self.rank, self.world_size = store, rank, world_size
        self.members: list[Member] = []
        self.siblings: dict[int, psutil.Process] = {}  # the other ranks on this machine
        self._first_error: TunewrightError | None = None

    def call(self, gpu: str | None, seconds: float) -> list[int]:
        """Answer the roll call, and return the ranks that have not done so in time."""
        me = Member(self.rank, socket.gethostname(), os.getpid(), psutil.Process().create_time(), gpu)
        self.post("member", asdict(me))
        answers = self.collect("member", seconds)
        self.members = [Member(**answer) for answer in answers.values()]
        for member in self.members:
            if member.host == me.host and member != me and (process := _process_of(member)):
                self.siblings[member.rank] = process
        return self.absent_from(answers)

    def post(self, topic: str, value: Any) -> None:
        self.store.set(f"{topic}/{self.rank}", json.dumps(value))

    def collect(self, topic: str, seconds: float) -> dict[int, Any]:
        """What each rank has posted, once all have or the time is up."""
        keys = [f"{topic}/{rank}" for rank in range(self.world_size)]
        deadline = time.monotonic() + seconds
        while not self.store.check(keys) and time.monotonic() < deadline and not self.posted_error():
            time.sleep(_POLL_SECONDS)
        return {rank: json.loads(self.store.get(key)) for rank, key in enumerate(keys) if self.store.check([key])}

    def absent_from(self, answers: Iterable[int]) -> list[int]:
        return sorted(set(range(self.world_size)) - set(answers))

    def posted_error(self) -> TunewrightError | None:
        if self._first_error is None and self.store.check(["error"]):
            kind, problems = json.loads(self.store.get("error"))
            self._first_error = _ERRORS[kind](*problems)
        return self._first_error

    def death(self) -> RunError | None:
        if dead := [rank for rank, process in self.siblings.items() if status_of(process) == psutil.STATUS_DEAD]:
            return RunError(f"{ranks_named(dead)} died without a word. The system does that when memory runs out.")
        return None

    def first_error(self, own: TunewrightError) -> TunewrightError:
        """When one rank fails, the others fail too as their connections break. All should tell of the first."""
        if self._first_error:
            return self._first_error
        own = self.death() or own
        try:
            kind = next(name for name, error_class in _ERRORS.items() if isinstance(own, error_class))
            self.store.compare_set("error", "", json.dumps([kind, own.args]))
            return self.posted_error() or own
        except RuntimeError:  # the store went with its rank
            self._first_error = self._first_error or own
            return self._first_error

    def has_failed(self) -> bool:
        """Whether the run is over already: a rank has met an error or has died, or the store has gone."""
        try:
            return bool(self.death() or self.posted_error())
        except RuntimeError:
            return True

    def is_first_to(self, deed: str) -> bool:
        try:
            return self.store.add(deed, 1) == 1
        except RuntimeError:
            return True


def ranks_named(ranks: Iterable[int]) -> str:
    *others, last = ranks
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"


def status_of(process: psutil.Process) -> str:
    """A process's status, which is "dead" from the moment that it begins to end.

    Linux takes away a process's memory, then closes its connections, and only then lists it as ended. Its peers notice
    the closed connections at once, so the missing memory is the one sign that comes in time.
    """
    try:
        if not process.is_running() or process.memory_info().vms == 0:
            return psutil.STATUS_DEAD
        status = process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD
    if status == psutil.STATUS_ZOMBIE:
        return psutil.STATUS_DEAD
    return status


def lost_contact(error: BaseException) -> RunError:
    return RunError(f"the node of rank 0 no longer answers ({first_line(error)}). Look at its output.")


def _process_of(member: Member) -> psutil.Process | None:
    try:
        process = psutil.Process(member.pid)
        return process if abs(process.create_time() - member.born) < 2 else None
    except psutil.Error:
        return None
