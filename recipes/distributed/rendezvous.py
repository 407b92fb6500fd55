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
    """What a rank tells the others about itself at the roll call."""

    rank: int
    host: str
    pid: int
    started_at: float  # with the pid, this tells a process from one in another container with the same host name
    gpu: str | None


class Rendezvous:
    """One rank's view of the other ranks, through a torch key-value store.

    The store raises RuntimeError once the process that serves it has gone.
    """

    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self.store = store
        self.rank = rank
        self.world_size = world_size
        self.members: list[Member] = []
        self.siblings: dict[int, psutil.Process] = {}  # the other ranks on this machine
        self._first_error: TunewrightError | None = None

    def answer_roll_call(self, gpu: str | None, seconds: float) -> list[int]:
        """Announce this rank, and wait up to `seconds` for the others. Return the ranks that are still missing."""
        me = Member(self.rank, socket.gethostname(), os.getpid(), psutil.Process().create_time(), gpu)
        self.post("member", asdict(me))
        answers = self.collect("member", seconds)

        self.members = [Member(**answer) for answer in answers.values()]
        for member in self.members:
            if member.host != me.host or member == me:
                continue
            process = _process_of(member)
            if process:
                self.siblings[member.rank] = process
        return self.absent_from(answers)

    def post(self, topic: str, value: Any) -> None:
        """Store this rank's value under a topic, for any rank to `collect`. The value must suit JSON."""
        self.store.set(f"{topic}/{self.rank}", json.dumps(value))

    def collect(self, topic: str, seconds: float) -> dict[int, Any]:
        """Return what each rank has posted under a topic, once all have posted, a rank has failed or the time is up."""
        keys = [f"{topic}/{rank}" for rank in range(self.world_size)]
        deadline = time.monotonic() + seconds
        while not self.store.check(keys) and time.monotonic() < deadline and not self.posted_error():
            time.sleep(_POLL_SECONDS)
        return {rank: json.loads(self.store.get(key)) for rank, key in enumerate(keys) if self.store.check([key])}

    def absent_from(self, answers: Iterable[int]) -> list[int]:
        """Return the ranks that are not among those in `answers`."""
        return sorted(set(range(self.world_size)) - set(answers))

    def posted_error(self) -> TunewrightError | None:
        """Return the first error that any rank has posted, or None if no rank has."""
        if self._first_error is None and self.store.check(["error"]):
            kind, problems = json.loads(self.store.get("error"))
            self._first_error = _ERRORS[kind](*problems)
        return self._first_error

    def sibling_death(self) -> RunError | None:
        """Return an error that names the other ranks on this machine whose processes have ended, if any have."""
        dead = [rank for rank, process in self.siblings.items() if status_of(process) == psutil.STATUS_DEAD]
        if dead:
            return RunError(f"{name_ranks(dead)} died without a word. The system does that when memory runs out.")
        return None

    def first_error(self, own: TunewrightError) -> TunewrightError:
        """Post this rank's `own` error unless another rank was first, and return whichever was first.

        When one rank fails, the others fail too as their connections break, and all should report the original cause.
        A dead rank cannot post anything, so its death takes the place of `own`.
        """
        if self._first_error:
            return self._first_error
        own = self.sibling_death() or own
        try:
            kind = next(name for name, error_class in _ERRORS.items() if isinstance(own, error_class))
            self.store.compare_set("error", "", json.dumps([kind, own.args]))
            return self.posted_error() or own
        except RuntimeError:  # the store went with its rank
            self._first_error = self._first_error or own
            return self._first_error

    def has_failed(self) -> bool:
        """Return whether the run is over already: a rank has met an error or has died, or the store has gone."""
        try:
            return bool(self.sibling_death() or self.posted_error())
        except RuntimeError:
            return True

    def is_first_to(self, action: str) -> bool:
        """Return True on the first rank that asks about this action, and on every rank if the store has gone."""
        try:
            return self.store.add(action, 1) == 1
        except RuntimeError:
            return True


def name_ranks(ranks: Iterable[int]) -> str:
    """Return words such as "rank 2" or "ranks 0, 1 and 3"."""
    *others, last = (str(rank) for rank in ranks)
    if not others:
        return f"rank {last}"
    return f"ranks {', '.join(others)} and {last}"


def status_of(process: psutil.Process) -> str:
    """Return a process's status, which is "dead" from the moment that it begins to end.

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


def lost_contact_error(error: BaseException) -> RunError:
    """Return the error to report when the store, which rank 0's node serves, has raised `error`."""
    return RunError(f"the node of rank 0 no longer answers ({first_line(error)}). Look at its output.")


def _process_of(member: Member) -> psutil.Process | None:
    """Return the member's process, or None if no process here has both its pid and its starting time."""
    try:
        process = psutil.Process(member.pid)
        if abs(process.create_time() - member.started_at) < 2:
            return process
    except psutil.Error:
        pass
    return None
