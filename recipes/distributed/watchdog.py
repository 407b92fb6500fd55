"""Ends a rank that would otherwise hang: when another has failed, the launcher is gone, or nothing moves.

A run has stalled when no rank has done anything for the limit. Doing anything means that the main thread's stack
changes, a step ends, bytes go to or come from the disk, or a child process computes. So a long download, compilation,
evaluation or save on one rank keeps all alive. CPU time does not count, since a hung collective spins.

The watchdog is not a plugin, since it must also cover joining, downloading and loading. Ranks tell each other of errors
and progress through the rendezvous store, which still answers when a collective hangs.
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
from typing import Any

import psutil

from recipes.core.errors import Interrupted, RunError, TunewrightError
from recipes.distributed.rendezvous import Rendezvous, lost_contact_error, name_ranks, status_of

_TICK_SECONDS = 1.0
# The main thread usually meets the same failure a moment later, and can then unwind in order.
_GRACE_SECONDS = 3.0
_STACK_SECONDS = 3.0
_FRAMES_SHOWN = 5
_MEBIBYTE = 1 << 20
_PACKAGES_WITH_COLLECTIVES = {"torch", "deepspeed", "accelerate", "transformers", "trl"}


class Watchdog:
    """A context manager that watches the thread which created it, and calls `abort` if the run has failed or stalled.

    `limit` is the stall timeout in seconds, or 0 for none. With `follows_parent`, the end of the parent process ends
    the run too.
    """

    def __init__(
        self, rendezvous: Rendezvous, limit: float, abort: Callable[[TunewrightError], object], *, follows_parent: bool
    ) -> None:
        self._rendezvous = rendezvous
        self._limit = limit
        self._abort = abort
        self._parent = os.getppid() if follows_parent else None
        self._watched_thread = threading.get_ident()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        """Wait for trouble, and then abort unless the watched thread leaves the block by itself a moment later."""
        try:
            error = self._wait_for_trouble()
        except RuntimeError as broken:
            error = lost_contact_error(broken)
        if error and not self._done.wait(_GRACE_SECONDS):
            self._abort(self._rendezvous.first_error(error))

    def _wait_for_trouble(self) -> TunewrightError | None:
        """Return the error that ends the run, or None once the watched block is over. A stall aborts at once."""
        rendezvous = self._rendezvous
        last_signs = None
        last_moves = 0
        idle_ticks = 0  # ticks rather than the clock, which also runs while a job is suspended
        while not self._done.wait(_TICK_SECONDS):
            is_over_limit = 0 < self._limit <= idle_ticks * _TICK_SECONDS
            if rendezvous.store.check(["stalled"]) or is_over_limit:
                self._abort(rendezvous.first_error(self._report_stall()))

            error = rendezvous.posted_error() or rendezvous.sibling_death()
            if error:
                return error
            if self._parent is not None and self._parent != os.getppid():
                return Interrupted("the launcher was ended.")

            # The ranks share one counter, to which each adds 1 in every tick in which it has done something.
            signs = self._signs_of_work()
            moves = rendezvous.store.add("moves", int(signs != last_signs))
            if moves == last_moves:
                idle_ticks += 1
            else:
                idle_ticks = 0
            last_signs = signs
            last_moves = moves
        return None

    def _signs_of_work(self) -> object:
        """Return a value that differs from the last one if this rank has worked in between."""
        stack = [(frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(self._watched_frame())]
        # A sibling's own watchdog is mute during a call that holds Python's lock, such as a large save.
        disk = [_disk_mebibytes(process) for process in (psutil.Process(), *self._rendezvous.siblings.values())]
        return stack, _Pulse.count, disk, _children_cpu_time()

    def _watched_frame(self) -> FrameType:
        return sys._current_frames()[self._watched_thread]

    def _report_stall(self) -> RunError:
        """Tell the other ranks that the run has stalled, exchange stacks with them, and return an error with all."""
        rendezvous = self._rendezvous
        frames = traceback.extract_stack(self._watched_frame())
        stack = [(frame.filename, frame.lineno, frame.name) for frame in frames]
        stopped = [rank for rank, process in rendezvous.siblings.items() if status_of(process) == psutil.STATUS_STOPPED]
        rendezvous.post("stall", {"stack": stack[-_FRAMES_SHOWN:], "stopped": stopped})
        rendezvous.store.set("stalled", "")

        faulthandler.dump_traceback(2)  # to the rank's log, with every thread
        for rank in stopped:
            rendezvous.siblings[rank].resume()  # so that it gives its stack, and can be ended
        answers = rendezvous.collect("stall", _STACK_SECONDS)

        frozen = set(rendezvous.absent_from(answers))
        for answer in answers.values():
            frozen.update(answer["stopped"])
        stacks = {rank: answer["stack"] for rank, answer in answers.items()}
        return RunError(_stall_message(self._limit, stacks, frozen))


def _stall_message(limit: float, stacks: dict[int, list[Any]], frozen: set[int]) -> str:
    """Return the message for a stalled run: the ranks that are likely to blame, and the stack of each rank.

    A stack lists [file, line, function], innermost last. `frozen` has the ranks that were stopped or did not answer.
    """
    stuck = []  # these are not waiting for other ranks in a collective
    ranks_by_stack = defaultdict(list)
    for rank, stack in stacks.items():
        innermost_file, _, _ = stack[-1]
        if _PACKAGES_WITH_COLLECTIVES.isdisjoint(Path(innermost_file).parts):
            stuck.append(rank)
        # A frozen rank was resumed before it gave its stack, and may have caught up. It is still listed apart.
        text = "\n".join(f"  {file}:{line} in {function}" for file, line, function in stack)
        ranks_by_stack[text, rank in frozen].append(rank)

    lines = [f"the run made no progress for {limit:g} s."]
    if frozen:
        lines.append(f"Frozen: {name_ranks(sorted(frozen))}.")
    elif stuck:
        lines.append(f"Stuck: {name_ranks(sorted(stuck))}.")
    for (text, _), ranks in ranks_by_stack.items():
        lines.append(f"Stack of {name_ranks(ranks)}:\n{text}")
    lines.append("If so long a wait is expected, raise parallel.stall_timeout; 0 turns it off.")
    return "\n".join(lines)


class _Pulse:
    """Counts the calls of `pulse` in this process."""

    count = 0


def pulse() -> None:
    """Tell the watchdog that work goes on. Loops that spend nearly all their time on one line need this."""
    _Pulse.count += 1


def _disk_mebibytes(process: psutil.Process) -> int:
    """Return the MiB that a process has written and read so far, or 0 if the system does not tell."""
    with suppress(psutil.Error, OSError):
        if not hasattr(process, "io_counters"):  # on macOS, a download or a save shows in the files that are open
            return sum(Path(file.path).stat().st_blocks * 512 for file in process.open_files()) // _MEBIBYTE
        counters = process.io_counters()
        return (counters.write_chars + counters.read_bytes) // _MEBIBYTE
    return 0


def _children_cpu_time() -> int:
    """Return the CPU time of this process's children, such as compilers, in whole units of two seconds.

    The unit is coarse so that workers which only poll do not seem to be working.
    """
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])  # user and system time, of the child and of its ended children
    return int(seconds) // 2
