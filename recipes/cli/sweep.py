"""A sweep: one folder with a run folder per job, and jobs that fail without stopping the rest."""

from __future__ import annotations

import json
import math
import shutil
import traceback
import uuid
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from recipes.cli.sweeper import Sweeper
from recipes.config.command import Command
from recipes.config.overrides import key_of, quote_literally, value_of
from recipes.core.errors import Interrupted, RunError, TunewrightError, UserError
from recipes.distributed.signals import hand_signal_to_submitit
from recipes.run_folder.durable import write_whole
from recipes.run_folder.folder import SWEEP_FAILURES, SWEEP_RECORD, SWEEP_SETTINGS, has_runs, is_run_folder, to_json
from recipes.run_folder.identity import digest_of, folder_name
from recipes.run_folder.objective import Objective
from recipes.run_folder.schema import FORMAT_VERSION, Summary
from recipes.terminal.console import console, plain, show_error


class NothingToSeek(BaseException):
    """Ends a search whose jobs lack its objective. Hydra would catch an `Exception`, and go on to the next job."""


@dataclass(frozen=True)
class SweepJob:
    """One job of a sweep."""

    sweep_folder: Path
    settings: dict[str, str]  # the swept keys with this job's values
    named_folder: Path | None = None  # if the user has set `hydra.sweep.subdir`
    ends_a_search: bool = False  # it is one of the ordinary runs at the end of `tune`

    def __str__(self) -> str:
        return describe_settings(self.settings)

    def folder(self, fingerprint: str) -> Path:
        """Return the job's run folder inside the sweep's. By default it is named after the swept values."""
        if self.named_folder:
            return self.named_folder

        words = []
        for key, value in self.settings.items():
            short_key = key.rpartition(".")[2]
            words.append(f"{short_key} {Path(value).name}")
        if not words:
            words = ["job"]

        # The settings count too: jobs that differ only in layout have one fingerprint, yet each must run.
        digest = digest_of([fingerprint, self.settings])
        return self.sweep_folder / folder_name(*words, digest=digest)


@dataclass(frozen=True)
class JobOutcome:
    """How one job of a sweep ended."""

    settings: dict[str, str]  # the swept keys with this job's values
    status: str  # `finished`, `interrupted` or `failed`
    folder: str | None = None  # of a job that finished
    error: str | None = None  # of a job that failed
    exit_code: int = 0


# A function that shows a sweep's results, given the sweep's folder, each job's outcome and the objective.
CloseSweep = Callable[[Path, Sequence[JobOutcome], Objective], None]


class Sweep:
    """Runs the jobs that Hydra hands over, and records how each ends. Use it in a `with` block, which tidies up.

    `overrides` are those to start Hydra with, beside the command's own. A launcher may pickle a sweep.
    """

    def __init__(self, command: Command, folder: Path, sweeper: Sweeper) -> None:
        if folder.is_file() or is_run_folder(folder):
            raise UserError(f"{folder} is not a sweep's folder. Name another output_dir=.")

        self.overrides = [*sweeper.overrides, f"hydra.sweep.dir={quote_literally(str(folder))}"]
        self._folder = folder
        self._sweeper = sweeper
        self._fixed_keys = command.fixed_keys
        self._new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
        # A cluster runs the jobs in other processes, so each leaves its outcome in a file.
        self._outcomes_folder = folder.resolve() / f".outcomes-{uuid.uuid4().hex[:8]}"

    def __enter__(self) -> Sweep:
        """Record the objective first, so that a sweep which is killed can still be reported."""
        settings = {"format_version": FORMAT_VERSION, "objective": str(self._sweeper.objective)}
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_whole(self._folder / SWEEP_SETTINGS, to_json(settings))
        except OSError as error:
            raise UserError(f"cannot write to {self._folder}: {error.strerror}. Name another output_dir=.") from None
        return self

    def __exit__(self, *_: object) -> None:
        """Delete the outcome files, and also the folders that the sweep made if no job came as far as a run folder."""
        shutil.rmtree(self._outcomes_folder, ignore_errors=True)

        if not self._new_folders or not self._folder.is_dir():
            return
        if any(path.is_dir() for path in self._folder.iterdir()):
            return
        for name in (SWEEP_RECORD, SWEEP_SETTINGS):
            (self._folder / name).unlink(missing_ok=True)
        for folder in self._new_folders:
            with suppress(OSError):
                folder.rmdir()

    def run_job(self, execute: Callable[[SweepJob], Summary]) -> float:
        """Run Hydra's current job and record its outcome. Return its score for Hydra's sweeper, or NaN if it has none.

        An error fails this job alone. An interruption stops the whole sweep.
        """
        job = self._current_job()
        number = HydraConfig.get().job.num
        console.rule(plain(f"job {number + 1}: {job}"))
        # This outcome stands only if the process is killed before it can record another.
        self._record_failure(number, job, RunError("it was ended before it could report. See the launcher's logs."))

        try:
            summary = execute(job)
        except (Interrupted, KeyboardInterrupt):
            self._record_outcome(number, JobOutcome(job.settings, "interrupted"))
            hand_signal_to_submitit()
            raise KeyboardInterrupt from None  # after an ordinary error, Hydra would go on to the next job
        except Exception as error:
            self._fail(number, job, error)
            if self._sweeper.takes_failures:
                raise RunError(f"job {number + 1} failed") from None
            return math.nan

        self._record_outcome(number, JobOutcome(job.settings, "finished", folder=summary.output_dir))
        return self._score(summary)

    def conclude(self, close: CloseSweep) -> int:
        """Show how the jobs went, with the errors last, and return the exit code."""
        outcome_files = sorted(self._outcomes_folder.glob("*.json"))
        outcomes = [JobOutcome(**json.loads(file.read_bytes())) for file in outcome_files]
        if not outcomes:
            return 0

        finished_count = sum(outcome.status == "finished" for outcome in outcomes)
        console.rule(f"{finished_count} of {len(outcomes)} jobs finished")

        # A search may try the same settings again. That job finds its run finished, or fails as the first one did.
        distinct = list({str(outcome.settings): outcome for outcome in outcomes}.values())
        failures = [outcome for outcome in distinct if outcome.status == "failed"]
        if has_runs(self._folder):
            self._write_failures(failures)
        close(self._folder, distinct, self._sweeper.objective)
        for failure in failures:
            show_error(f"{describe_settings(failure.settings)} failed: {failure.error}")
        return min((failure.exit_code for failure in failures), default=0)

    def _current_job(self) -> SweepJob:
        """Return the job that Hydra is running, with its value for each key that the command or the sweeper varies."""
        hydra = HydraConfig.get()
        settings = swept_settings(hydra.overrides.task, self._fixed_keys)
        if Path(str(hydra.sweep.subdir)) == Path():
            return SweepJob(self._folder, settings)
        return SweepJob(self._folder, settings, self._folder / str(hydra.sweep.subdir))

    def _score(self, summary: Summary) -> float:
        """Return the figure that a finished job is ranked by, or NaN if the job lacks it. A search ends there."""
        objective = self._sweeper.objective
        score = objective.score_for_sweeper(summary)
        if score is not None:
            return score
        if self._sweeper.searches:
            raise NothingToSeek(f"the search has stopped, since a finished job has no {objective.name} to seek.")
        return math.nan

    def _fail(self, job_number: int, job: SweepJob, error: Exception) -> None:
        """Show and record the error that ended a job. Delete the folder that Hydra made for it, if that is empty."""
        if not isinstance(error, TunewrightError):
            traceback.print_exc()
            error = RunError(f"{type(error).__name__}: {error}")
        show_error(error)
        self._record_failure(job_number, job, error)
        if job.named_folder:
            with suppress(OSError):
                job.named_folder.rmdir()

    def _record_failure(self, job_number: int, job: SweepJob, error: TunewrightError) -> None:
        outcome = JobOutcome(job.settings, "failed", error=str(error), exit_code=error.exit_code)
        self._record_outcome(job_number, outcome)

    def _record_outcome(self, job_number: int, outcome: JobOutcome) -> None:
        """Write a job's outcome to the file that `conclude` reads, in place of any earlier outcome of that job."""
        self._outcomes_folder.mkdir(parents=True, exist_ok=True)
        write_whole(self._outcomes_folder / f"{job_number:06}.json", to_json(asdict(outcome)))

    def _write_failures(self, failures: Sequence[JobOutcome]) -> None:
        """List the failed jobs in the sweep's folder. A job that failed before it had a folder has no other trace."""
        entries = [{"settings": failure.settings, "error": failure.error} for failure in failures]
        content = {"format_version": FORMAT_VERSION, "failures": entries}
        with suppress(OSError):  # the disk may be the very reason why the jobs failed
            write_whole(self._folder / SWEEP_FAILURES, to_json(content))


def swept_settings(overrides: Iterable[str], fixed_keys: Container[str]) -> dict[str, str]:
    """Return the keys and values of a job's overrides, without the keys that are the same for all jobs."""
    settings = {key_of(override): value_of(override) for override in overrides}
    return {key: value for key, value in settings.items() if key not in fixed_keys and not key.startswith("hydra.")}


def describe_settings(settings: Mapping[str, str]) -> str:
    """Return a job's swept settings as they would be typed."""
    if not settings:
        return "the only job"
    return " ".join(f"{key}={value}" for key, value in settings.items())
