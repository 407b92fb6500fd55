"""Trains a search's trials, as many at once as there are groups of devices, and ranks them as a sweep's jobs."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from recipes.cli.sweep import SweepJob
from recipes.core.errors import DiskError, Interrupted, RunError, UserError
from recipes.pipeline.stages import download_weights, train_in_silence, training_in_folder
from recipes.report.jobs import Job
from recipes.report.ranking import missing_score_warnings, rank
from recipes.report.search import TRIALS, TrialRecord, job_of_trial
from recipes.run_folder.objective import Objective
from recipes.tune.devices import DevicePool, Devices
from recipes.tune.display import show_round, show_trial
from recipes.tune.folder import SearchFolder
from recipes.tune.space import Space, Trial
from recipes.tune.template import TrialTemplate

_SECONDS_BETWEEN_SIGNALS = 0.5


@dataclass(frozen=True)
class _Running:
    """A trial whose ranks are training."""

    trial: Trial
    devices: Devices
    in_folder: ExitStack  # closing it closes the trial's folder, or writes an error down there


class TrialRunner:
    """Trains the trials that have no result in the search's folder yet."""

    def __init__(
        self, folder: SearchFolder, space: Space, template: TrialTemplate, pool: DevicePool, objective: Objective
    ) -> None:
        self._folder = folder
        self._space = space
        self._template = template
        self._pool = pool
        self._objective = objective
        self._records: dict[Trial, TrialRecord] = {}
        self._jobs: dict[Trial, Job] = {}  # of the trials that have ended
        self._round_number = 0

    def train(self, trials: Sequence[Trial], round_number: int) -> None:
        """Bring these trials to their end. One that fails only loses, unless no trial can be trained or scored."""
        new = [trial for trial in trials if trial not in self._records]
        if not new:
            return
        if round_number != self._round_number:
            self._round_number = round_number
            show_round(round_number)

        waiting = []
        for trial in new:
            settings = self._space.settings(trial)
            name = SweepJob(Path(TRIALS), settings).folder(self._folder.fingerprint)
            self._record(trial, TrialRecord(round=round_number, settings=settings, name=str(name)))
            if _has_result(job_of_trial(self._folder.path, self._records[trial])):
                self._end(trial, is_earlier=True)
            else:
                waiting.append(trial)
        if waiting:
            download_weights(self._template.run)
            self._train_side_by_side(waiting)
        self._check_for_scores()

    def ranked(self, trials: Sequence[Trial]) -> list[Trial]:
        """Return those of these trials that have a score, the best first."""
        trial_of_job = {self._jobs[trial]: trial for trial in trials}
        standings = rank(list(trial_of_job), self._objective).job_standings
        return [trial_of_job[standing.job] for standing in standings if standing.place]

    def _train_side_by_side(self, waiting: list[Trial]) -> None:
        """Give each group of devices the next waiting trial as soon as the group is free.

        The threads only wait for the ranks. All else changes the state of the process, and so is done in this thread.
        """
        free = self._pool.groups_for(len(waiting))
        running: dict[Future[None], _Running] = {}
        with ThreadPoolExecutor(max_workers=len(free)) as threads:
            try:
                while waiting or running:
                    if waiting and free:
                        self._start(waiting.pop(0), free, running, threads)
                        continue
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        free.append(running[future].devices)
                        self._finish(running.pop(future), future)
            finally:
                _stop(running)

    def _start(
        self, trial: Trial, free: list[Devices], running: dict[Future[None], _Running], threads: ThreadPoolExecutor
    ) -> None:
        """Move a group of devices from `free` to a trial in `running`. A trial that does not fit ends at once."""
        stored = self._records[trial]
        in_folder = ExitStack()
        try:
            run, record = self._template.run_of(self._space.values(trial), free[0], self._folder.path / stored.name)
            run = in_folder.enter_context(training_in_folder(run, record.with_run_fields(swept=stored.settings)))
        except UserError as error:
            self._end(trial, error=error)
            return
        running[threads.submit(train_in_silence, run)] = _Running(trial, free.pop(0), in_folder)

    def _finish(self, running: _Running, future: Future[None]) -> None:
        """Close the folder of a trial whose ranks have ended."""
        try:
            with running.in_folder:
                future.result()
        except DiskError:  # which would fail every later trial too
            raise
        except (RunError, UserError) as error:
            self._end(running.trial, error=error)
        else:
            self._end(running.trial)

    def _end(self, trial: Trial, *, error: Exception | None = None, is_earlier: bool = False) -> None:
        """Read and show how a trial has ended."""
        if error:
            self._record(trial, self._records[trial].model_copy(update={"error": str(error)}))
        self._jobs[trial] = job_of_trial(self._folder.path, self._records[trial])
        show_trial(self._jobs[trial], self._objective, is_earlier=is_earlier)

    def _record(self, trial: Trial, record: TrialRecord) -> None:
        self._records[trial] = record
        self._folder.update(trials=list(self._records.values()))

    def _check_for_scores(self) -> None:
        """Raise an error if no trial has a score, and lower rates would not bring one."""
        jobs = list(self._jobs.values())
        if self.ranked(list(self._jobs)):
            return
        if any(job.has_finished for job in jobs):
            raise UserError(*missing_score_warnings(self._folder.path, jobs, self._objective))
        if not any(_has_result(job) for job in jobs):
            raise RunError(f"no trial could be trained. The first failed with: {jobs[0].error}")


def _has_result(job: Job) -> bool:
    """Return whether a trial has finished, or has failed by its own settings, as one that diverged has.

    A trial that failed for any other reason, such as a lack of memory, is tried again by the next command.
    """
    has_verdict = job.run is not None and job.run.verdict is not None
    return job.has_finished or has_verdict


def _stop(running: dict[Future[None], _Running]) -> None:
    """Have the trials that are running save a checkpoint and end. A second Ctrl-C ends them at once."""
    try:
        _signal_ranks_until_done(running, signal.SIGTERM)
    finally:
        _signal_ranks_until_done(running, signal.SIGKILL)
        for future, stopped in running.items():
            with suppress(Interrupted, RunError, UserError), stopped.in_folder:
                future.result()


def _signal_ranks_until_done(running: dict[Future[None], _Running], number: int) -> None:
    """Send a signal to the ranks that this process has started, again and again, since some may only be starting."""
    while not all(future.done() for future in running):
        for child in psutil.Process().children():
            with suppress(psutil.Error, ProcessLookupError):
                if os.getsid(child.pid) == child.pid:  # a rank leads a session of its own
                    child.send_signal(number)
        wait(running, timeout=_SECONDS_BETWEEN_SIGNALS)
