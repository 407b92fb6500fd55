"""A sweep: one folder with a run folder per job, and jobs that fail without stopping the rest."""

from __future__ import annotations

import json
import math
import shutil
import traceback
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from recipes.config.compose import compose
from recipes.config.overrides import has_interpolation, is_sweep, key_of, quote_literally, value_of
from recipes.core.errors import Interrupted, RunError, TunewrightError, UserError
from recipes.core.run import Recipe
from recipes.distributed.signals import hand_signal_to_submitit
from recipes.run_folder.durable import write_whole
from recipes.run_folder.folder import SWEEP_FAILURES, SWEEP_RECORD, SWEEP_SETTINGS, has_runs, is_run_folder, to_json
from recipes.run_folder.identity import RUNS, digest_of, folder_name
from recipes.run_folder.objective import AUTO, Objective, parse_objective
from recipes.run_folder.schema import FORMAT_VERSION, Summary
from recipes.terminal.console import console, plain, show_error


@dataclass(frozen=True)
class SweepJob:
    """One job of a sweep."""

    sweep_folder: Path
    settings: dict[str, str]  # the swept keys with this job's values

    def __str__(self) -> str:
        if not self.settings:
            return "the only job"
        return " ".join(f"{key}={value}" for key, value in self.settings.items())

    def folder(self, fingerprint: str) -> Path:
        """Return the job's run folder inside the sweep's, named after its swept values and the run's fingerprint."""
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


# A function that shows a sweep's results, given the sweep's folder and each job's outcome.
CloseSweep = Callable[[Path, Sequence[JobOutcome], Objective], None]


class Sweep:
    """Runs the jobs that Hydra hands over, and records how each ends. Use it in a `with` block, which tidies up.

    `overrides` are the ones to start Hydra with: the command's own, and one that names the sweep's folder.
    """

    def __init__(self, recipe: Recipe, overrides: Sequence[str]) -> None:
        self._folder = _choose_folder(recipe, overrides)
        if self._folder.is_file() or is_run_folder(self._folder):
            raise UserError(f"{self._folder} is not a sweep's folder. Name another output_dir=.")

        self.overrides = [*overrides, f"hydra.sweep.dir={quote_literally(str(self._folder))}"]
        asked = [value_of(override) for override in overrides if key_of(override) == "objective"]
        self._objective = parse_objective(asked[-1] if asked else AUTO, recipe.ranked_by)
        self._swept_keys = [key_of(override) for override in overrides if is_sweep(override)]
        self._new_folders = [path for path in (self._folder, *self._folder.parents) if not path.exists()]
        # A cluster runs the jobs in other processes, so each leaves its outcome in a file.
        self._outcomes_folder = self._folder.resolve() / f".outcomes-{uuid.uuid4().hex[:8]}"

    def __enter__(self) -> Sweep:
        return self

    def __exit__(self, *_: object) -> None:
        """Delete the outcome files, and also the folders that the sweep made if no job came as far as a run folder."""
        shutil.rmtree(self._outcomes_folder, ignore_errors=True)

        if not self._new_folders or not self._folder.is_dir():
            return
        if any(path.is_dir() for path in self._folder.iterdir()):
            return
        (self._folder / SWEEP_RECORD).unlink(missing_ok=True)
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
            if not isinstance(error, TunewrightError):
                traceback.print_exc()
                error = RunError(f"{type(error).__name__}: {error}")
            show_error(error)
            self._record_failure(number, job, error)
            return math.nan

        self._record_outcome(number, JobOutcome(job.settings, "finished", folder=summary.output_dir))
        return self._score(summary)

    def conclude(self, close: CloseSweep) -> int:
        """Show how the jobs went, with the errors last, and return the exit code."""
        outcome_files = sorted(self._outcomes_folder.glob("*.json"))
        outcomes = [JobOutcome(**json.loads(file.read_bytes())) for file in outcome_files]
        if not outcomes:
            return 0

        finished = [outcome for outcome in outcomes if outcome.status == "finished"]
        failures = [outcome for outcome in outcomes if outcome.status == "failed"]
        if has_runs(self._folder):
            self._write_failures(failures)
            settings = {"format_version": FORMAT_VERSION, "objective": str(self._objective)}
            write_whole(self._folder / SWEEP_SETTINGS, to_json(settings))

        console.rule(f"{len(finished)} of {len(outcomes)} jobs finished")
        close(self._folder, outcomes, self._objective)
        for failure in failures:
            job = SweepJob(self._folder, failure.settings)
            show_error(f"{job} failed: {failure.error}")
        return min((failure.exit_code for failure in failures), default=0)

    def _current_job(self) -> SweepJob:
        """Return the job that Hydra is running, with its value for each key that the command or the sweeper varies."""
        hydra_config = HydraConfig.get()
        swept_keys = set(self._swept_keys)
        for parameter in hydra_config.sweeper.get("params") or ():
            swept_keys.add(key_of(parameter))

        settings = {}
        for override in hydra_config.overrides.task:
            key = key_of(override)
            if key in swept_keys:
                settings[key] = value_of(override)
        return SweepJob(Path(hydra_config.sweep.dir), settings)

    def _score(self, summary: Summary) -> float:
        """Return the held-out score that a finished job is ranked by, or NaN if the job lacks it."""
        score = self._objective.score_for_sweeper(summary)
        if score is None:
            return math.nan
        return score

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


def _choose_folder(recipe: Recipe, overrides: Sequence[str]) -> Path:
    """Return a sweep's folder: the one that the command names, or else its experiment's, or else a default in runs/."""
    folder_overrides = [override for override in overrides if key_of(override) in ("output_dir", "hydra.sweep.dir")]
    if any(is_sweep(override) for override in folder_overrides):
        raise UserError("output_dir is the folder of the whole sweep, so it takes one value.")

    folder: str | None
    if folder_overrides:
        if has_interpolation(folder_overrides[-1]):
            raise UserError(
                "a sweep's output_dir is needed before Hydra resolves anything, so it cannot contain ${...}. "
                "Let the shell fill it in."
            )
        folder = value_of(folder_overrides[-1])
    else:
        folder = _output_dir_of_experiment(recipe, overrides)

    if folder is None or folder == "None":
        return _default_folder(recipe, overrides)
    return Path(folder).expanduser()


def _default_folder(recipe: Recipe, overrides: Sequence[str]) -> Path:
    """Return a folder in runs/ for a sweep, named after the recipe and a digest of the overrides.

    The swept values are left out of the digest, so a sweep that is widened finds the jobs that it has finished.
    """
    identity = []
    for override in overrides:
        if is_sweep(override):
            identity.append(key_of(override))
        else:
            identity.append(override)
    return RUNS / folder_name(recipe.name, "sweep", digest=digest_of(sorted(identity)))


def _output_dir_of_experiment(recipe: Recipe, overrides: Sequence[str]) -> str | None:
    """Return the `output_dir` that the command's `experiment=` sets, or None if there is no such folder."""
    fixed = [override for override in overrides if not is_sweep(override) and not key_of(override).startswith("hydra")]
    if not any(key_of(override) == "experiment" for override in fixed):
        return None

    try:
        return compose(recipe, fixed).output_dir
    except UserError:  # each job will report the mistake
        return None
