"""How a run that does not finish is written down and told, be it by the main thread or by the watchdog's."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from recipes.core.errors import Interrupted, RunError, TunewrightError
from recipes.core.run import Run
from recipes.distributed.group import blaming_first_error
from recipes.distributed.rendezvous import Rendezvous
from recipes.distributed.signals import ignoring_sigterm_when
from recipes.report.writing import warning_on_failure, write_report
from recipes.run_folder import folder
from recipes.run_folder.summary import write_stopped_summary
from recipes.terminal.console import exit_now, show_error

# Long enough for every rank's watchdog to read the error, and for rank 0 to write it down.
_LINGER_SECONDS = 2


class Ending:
    """Writes a failed or interrupted run's summary and report, from whichever thread meets the error first."""

    def __init__(self) -> None:
        self._run: Run | None = None
        self._writes = False
        self._lock = threading.RLock()

    @contextmanager
    def recording(self, run: Run, *, writes: bool) -> Iterator[None]:
        """Write down in the run's folder any error that ends this block, or that `abort` is given meanwhile."""
        self._run = run
        self._writes = writes
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            with self._lock:
                self._record(error)
            raise
        finally:
            self._run = None

    @contextmanager
    def ending_the_rank(self, rendezvous: Rendezvous, *, raises: bool) -> Iterator[None]:
        """Tell of the run's first error and end the process, or raise that error if `raises` is set.

        A launcher that has lost a rank sends SIGTERM to the others, which would cut them off as they tell of that
        rank. So they ignore it once the run has failed. The watchdog ends a rank that has not noticed the failure.
        """
        if rendezvous.world_size == 1:
            yield
            return
        with ignoring_sigterm_when(rendezvous.has_failed):
            try:
                with blaming_first_error(rendezvous):
                    yield
            except TunewrightError as error:
                if not raises:
                    self.abort(rendezvous, error)
                raise

    def abort(self, rendezvous: Rendezvous, error: TunewrightError) -> NoReturn:
        """Write the error down, print it once on each node, and end this process without any clean-up."""
        self._lock.acquire()  # never released: the other thread waits for this one to end the process
        try:
            self._record(error)
            first_rank_of_node = rendezvous.rank - int(os.environ.get("LOCAL_RANK", 0))
            node = os.environ.get("SLURM_NODEID") or first_rank_of_node
            if rendezvous.is_first_to(f"speak/{node}"):
                show_error(error)
            if rendezvous.world_size > 1:
                time.sleep(_LINGER_SECONDS)
        finally:
            exit_now(error.exit_code)

    def _record(self, error: BaseException) -> None:
        """Write a summary that says why the run stopped, unless it has one, and then its report."""
        run = self._run
        # Any rank writes down a failure, since a launcher may end the one that writes before it has heard of that.
        if run is None or not (self._writes or isinstance(error, RunError)):
            return
        if not (run.folder / folder.SUMMARY).is_file():
            failure = None if isinstance(error, KeyboardInterrupt | Interrupted) else str(error)
            with suppress(OSError):  # the error may be the disk's
                write_stopped_summary(run, failure)
        if self._writes:
            write_report_or_warn(run)


def write_report_or_warn(run: Run) -> None:
    """Write the run's report.html. A failure to do so is only a warning."""
    with warning_on_failure(run.folder / folder.REPORT):
        write_report(run.folder)
