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
from recipes.config.overrides import is_filled_in, is_sweep, key_of, literal, value_of
from recipes.core.errors import Interrupted, RunError, TunewrightError, UserError
from recipes.core.run import Recipe
from recipes.distributed.signals import hand_signal_to_submitit
from recipes.run_folder.durable import write_whole
from recipes.run_folder.folder import SWEEP_FAILURES, SWEEP_RECORD, has_runs, is_run_folder, to_json
from recipes.run_folder.identity import RUNS, digest_of, folder_name
from recipes.run_folder.schema import FORMAT_VERSION, Summary
from recipes.terminal.console import console, plain, show_error

_CHANCE = 0.5


@dataclass(frozen=True)
class SweepJob:
    sweep_folder: Path
    # The swept keys with this job's values.
    settings: dict[str, str]

    def __str__(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items()) or "the only job"

    def folder(self, fingerprint: str) -> Path:
        words = [f"{key.rpartition('.')[2]} {Path(value).name}" for key, value in self.settings.items()]
        # The settings count too: jobs that differ only in layout have one fingerprint, yet each must run.
        return self.sweep_folder / folder_name(*(words or ["job"]), digest=digest_of([fingerprint, self.settings]))


@dataclass(frozen=True)
class JobOutcome:
    settings: dict[str, str]
    status: str
    folder: str | None = None  # of a job that finished
    error: str | None = None
    exit_code: int = 0


CloseSweep = Callable[[Path, Sequence[JobOutcome]], None]


class Sweep:
    def __init__(self, recipe: Recipe, overrides: Sequence[str]) -> None:
        named = [override for override in overrides if key_of(override) in ("output_dir", "hydra.sweep.dir")]
        if any(map(is_sweep, named)):
            raise UserError("output_dir is the folder of the whole sweep, so it takes one value.")
        # The swept values do not count, so a sweep that is widened finds the jobs that it has finished.
        fixed = sorted(key_of(override) if is_sweep(override) else override for override in overrides)
        default = RUNS / folder_name(recipe.name, "sweep", digest=digest_of(fixed))
        folder = value_of(named[-1]) if named else str(_experiments_folder(recipe, overrides))
        if named and is_filled_in(named[-1]):
            raise UserError("a sweep's output_dir is needed before Hydra resolves anything. Let the shell fill it in.")
        self._wanted = default if folder == "None" else Path(folder).expanduser()
        if self._wanted.is_file() or is_run_folder(self._wanted):
            raise UserError(f"{self._wanted} is not a sweep's folder. Name another output_dir=.")
        self.overrides = [*overrides, f"hydra.sweep.dir={literal(str(self._wanted))}"]
        self._ranked_by = recipe.ranked_by
        self._swept = [key_of(override) for override in overrides if is_sweep(override)]
        self._made = [path for path in (self._wanted, *self._wanted.parents) if not path.exists()]
        # A cluster runs the jobs in other processes, so each leaves its outcome in a file.
        self._outcomes = self._wanted.resolve() / f".outcomes-{uuid.uuid4().hex[:8]}"

    def __enter__(self) -> Sweep:
        return self

    def __exit__(self, *_: object) -> None:
        """Leave nothing behind if no job came as far as a run folder."""
        shutil.rmtree(self._outcomes, ignore_errors=True)
        if self._made and self._wanted.is_dir() and not any(path.is_dir() for path in self._wanted.iterdir()):
            (self._wanted / SWEEP_RECORD).unlink(missing_ok=True)
            for path in self._made:
                with suppress(OSError):
                    path.rmdir()

    def run_job(self, execute: Callable[[SweepJob], Summary]) -> float:
        """Run Hydra's current job. Returns the score that it is ranked by, for a sweeper, or NaN if it has none."""
        hydra = HydraConfig.get()
        swept = {*self._swept, *map(key_of, hydra.sweeper.get("params") or ())}
        settings = {key_of(item): value_of(item) for item in hydra.overrides.task if key_of(item) in swept}
        job = SweepJob(Path(hydra.sweep.dir), settings)
        console.rule(plain(f"job {hydra.job.num + 1}: {job}"))
        self._note(hydra.job.num, job, RunError("it was ended before it could report. See the launcher's logs."))
        try:
            summary = execute(job)
        except (Interrupted, KeyboardInterrupt):
            self._note(hydra.job.num, job, Interrupted())
            hand_signal_to_submitit()
            raise KeyboardInterrupt from None  # of the whole sweep, which Hydra would go on with after an error
        except Exception as error:
            if not isinstance(error, TunewrightError):
                traceback.print_exc()
                error = RunError(f"{type(error).__name__}: {error}")
            show_error(error)
            self._note(hydra.job.num, job, error)
            return math.nan
        self._note(hydra.job.num, job, summary)
        score = summary.score_after(self._ranked_by)
        if self._ranked_by == "reward_accuracy" and summary.margins_near_zero:
            return _CHANCE
        return math.nan if score is None else score

    def conclude(self, close: CloseSweep) -> int:
        """Show how the jobs went, with the errors last, and return the exit code."""
        outcomes = [JobOutcome(**json.loads(file.read_bytes())) for file in sorted(self._outcomes.glob("*.json"))]
        if not outcomes:
            return 0
        failures = [outcome for outcome in outcomes if outcome.status == "failed"]
        if has_runs(self._wanted):
            # A job may fail before it has a folder, and this is then its only trace.
            listed = [{"settings": failure.settings, "error": failure.error} for failure in failures]
            with suppress(OSError):  # the jobs' error may be the disk's
                write_whole(
                    self._wanted / SWEEP_FAILURES, to_json({"format_version": FORMAT_VERSION, "failures": listed})
                )
        console.rule(f"{sum(one.status == 'finished' for one in outcomes)} of {len(outcomes)} jobs finished")
        close(self._wanted, outcomes)
        for failure in failures:
            show_error(f"{SweepJob(self._wanted, failure.settings)} failed: {failure.error}")
        return min((failure.exit_code for failure in failures), default=0)

    def _note(self, number: int, job: SweepJob, end: Summary | TunewrightError) -> None:
        if isinstance(end, Summary):
            outcome = JobOutcome(job.settings, "finished", end.output_dir)
        elif isinstance(end, Interrupted):
            outcome = JobOutcome(job.settings, "interrupted")
        else:
            outcome = JobOutcome(job.settings, "failed", error=str(end), exit_code=end.exit_code)
        self._outcomes.mkdir(parents=True, exist_ok=True)
        write_whole(self._outcomes / f"{number:06}.json", to_json(asdict(outcome)))


def _experiments_folder(recipe: Recipe, overrides: Sequence[str]) -> str | None:
    fixed = [override for override in overrides if not is_sweep(override) and not key_of(override).startswith("hydra")]
    with suppress(UserError):  # each job will say so
        return compose(recipe, fixed).output_dir if "experiment" in map(key_of, fixed) else None
    return None
