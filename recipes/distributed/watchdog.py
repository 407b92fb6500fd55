"""Ends a rank that would otherwise hang: when another has failed, the launcher is gone, or nothing moves.

A run has stalled when no rank has done anything for the limit. Doing anything means that the main thread's stack
changes, a step ends, bytes go to or come from the disk, or a child process computes. So a long download, compilation,
evaluation or save on one rank keeps all alive. CPU time does not count, since a hung collective spins.
"""

from __future__ import annotations

import faulthandler
import os
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil

from recipes.core.errors import Interrupted, RunError, TunewrightError
from recipes.distributed.rendezvous import Rendezvous, lost_contact, ranks_named, status_of

_TICK_SECONDS = 1.0
# The main thread usually meets the same failure a moment later, and can then unwind in order.
_GRACE_SECONDS = 3.0
_STACK_SECONDS = 3.0
_FRAMES_SHOWN = 5
_MEBIBYTE = 1 << 20
_COLLECTIVE_CODE = {"torch", "deepspeed", "accelerate", "transformers", "trl"}


class Watchdog:
    def __init__(
        self, rendezvous: Rendezvous, limit: float, abort: Callable[[TunewrightError], object], *, follows_parent: bool
    ) -> None:
        self._rendezvous, self._limit, self._abort = rendezvous, limit, abort
        self._parent = os.getppid() if follows_parent else None
        self._watched = threading.get_ident()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        try:
            error = self._wait_for_trouble()
        except RuntimeError as broken:
            error = lost_contact(broken)
        if error and not self._done.wait(_GRACE_SECONDS):
            self._abort(self._rendezvous.first_error(error))

    def _wait_for_trouble(self) -> TunewrightError | None:
        rendezvous = self._rendezvous
        signs, moves, idle_ticks = None, 0, 0  # ticks rather than the clock, which also runs while a job is suspended
        while not self._done.wait(_TICK_SECONDS):
            if rendezvous.store.check(["stalled"]) or 0 < self._limit <= idle_ticks * _TICK_SECONDS:
                self._abort(rendezvous.first_error(self._stall()))
            if error := rendezvous.posted_error() or rendezvous.death():
                return error
            if self._parent not in (None, os.getppid()):
                return Interrupted("the launcher was ended.")
            before, signs = signs, self._signs_of_work()
            moves_before, moves = moves, rendezvous.store.add("moves", int(signs != before))
            idle_ticks = 0 if moves != moves_before else idle_ticks + 1
        return None

    def _signs_of_work(self) -> object:
        stack = [(frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(self._frame())]
        # A sibling's own watchdog is mute during a call that holds Python's lock, such as a large save.
        disk = [_disk_mebibytes(process) for process in (psutil.Process(), *self._rendezvous.siblings.values())]
        return stack, _Pulse.count, disk, _children_seconds()

    def _frame(self) -> FrameType:
        return sys._current_frames()[self._watched]

    def _stall(self) -> RunError:
        rendezvous = self._rendezvous
        stack = [(frame.filename, frame.lineno, frame.name) for frame in traceback.extract_stack(self._frame())]
        stopped = [rank for rank, process in rendezvous.siblings.items() if status_of(process) == psutil.STATUS_STOPPED]
        rendezvous.post("stall", {"stack": stack[-_FRAMES_SHOWN:], "stopped": stopped})
        rendezvous.store.set("stalled", "")
        faulthandler.dump_traceback(2)  # to the rank's log, with every thread
        for rank in stopped:
            rendezvous.siblings[rank].resume()  # so that it gives its stack, and can be ended
        answers = rendezvous.collect("stall", _STACK_SECONDS)

        frozen = {
            *rendezvous.absent_from(answers),
            *(rank for answer in answers.values() for rank in answer["stopped"]),
        }
        # A frozen rank was let go before it gave its stack, and may have caught up. It is still listed apart.
        stacks = defaultdict(list)
        for rank, answer in answers.items():
            stacks[tuple(map(tuple, answer["stack"])), rank in frozen].append(rank)
        astray = [
            rank
            for (stack, _), ranks in stacks.items()
            if not _COLLECTIVE_CODE & set(Path(stack[-1][0]).parts)
            for rank in ranks
        ]
        lines = [f"the run made no progress for {self._limit:g} s."]
        if frozen:
            lines.append(f"Frozen: {ranks_named(sorted(frozen))}.")
        elif astray:
            lines.append(f"Stuck: {ranks_named(sorted(astray))}.")
        for (frames, _), ranks in stacks.items():
            lines += [f"Stack of {ranks_named(ranks)}:", *(f"  {file}:{line} in {name}" for file, line, name in frames)]
        return RunError("\n".join([*lines, "If the wait was meant, raise parallel.stall_timeout; 0 turns it off."]))


class _Pulse:
    count = 0


def pulse() -> None:
    """A sign of work, for loops that spend nearly all their time on one line."""
    _Pulse.count += 1


def _disk_mebibytes(process: psutil.Process) -> int:
    with suppress(psutil.Error, OSError):
        if not hasattr(process, "io_counters"):  # on macOS, a download or a save shows in the files that are open
            return sum(Path(file.path).stat().st_blocks * 512 for file in process.open_files()) // _MEBIBYTE
        counters = process.io_counters()
        return (counters.write_chars + counters.read_bytes) // _MEBIBYTE
    return 0


def _children_seconds() -> int:
    """The CPU time of compilers and the like. It is rounded, so that workers that only poll do not count."""
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return int(seconds) // 2
