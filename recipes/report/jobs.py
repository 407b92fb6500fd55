"""Reads the jobs of a sweep, or the runs below any folder, with what is needed to rank them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recipes.cli.sweep import JobOutcome
from recipes.core.errors import UserError
from recipes.report.records import ReportedRun, read_run, read_stored
from recipes.run_folder.folder import (
    CONFIG,
    RECORD_ERRORS,
    SWEEP_FAILURES,
    SWEEP_SETTINGS,
    NewerFormatError,
    find_runs,
    load_yaml,
)
from recipes.run_folder.identity import digest_of
from recipes.run_folder.listing import DAMAGED, FAILED, FINISHED, NEWER, may_be_run
from recipes.run_folder.objective import CHANCE_ACCURACY, Objective, parse_objective, recorded_ranked_by, stored_figures
from recipes.run_folder.schema import RunOutline, Stored
from recipes.system.secrets import hide_in_tree

SEED = "train.seed"
_LEAST_WITH_EXPONENT = 1e16  # Python writes a float of this size or more as in 1e+16
_MAX_NAMES = 3  # of the runs that one warning is about


class _Failure(Stored):
    """A failed job as failures.json lists it: the values of the swept keys, and the error."""

    settings: dict[str, str]
    error: str


class _Failures(Stored):
    """A sweep's failures.json."""

    failures: list[_Failure]


class _SweepSettings(Stored):
    """A sweep's sweep.json."""

    objective: str


@dataclass(frozen=True, eq=False)
class Job:
    """One job of a sweep, or one run of a comparison."""

    swept: dict[str, str]  # the swept keys, with this job's values
    status: str
    error: str | None = None
    run: ReportedRun | None = None  # a job may fail before it has a folder
    name: str = ""  # the path of the run's folder, from the folder that is reported on
    # Of what the settings only name, such as the rows and the weights. Each is under its section of the config.
    digests: dict[str, str] = field(default_factory=dict)

    @functools.cached_property
    def recorded(self) -> dict[str, Any]:
        """The settings that the job's run recorded, by dotted keys and without secrets.

        Whole numbers are ints, since a setting that was typed as 0 is the same as its default of 0.0.
        """
        settings = hide_in_tree(self.run.settings) if self.run else {}
        for key, value in settings.items():
            if isinstance(value, float) and value.is_integer() and abs(value) < _LEAST_WITH_EXPONENT:
                settings[key] = int(value)
        return settings

    @functools.cached_property
    def figures(self) -> dict[str, float]:
        """The job's finite figures by name. A job that has not finished has none."""
        if self.run is None or self.run.summary is None or not self.has_finished:
            return {}
        return stored_figures(self.run.summary, self.run.folder)

    @property
    def is_damaged(self) -> bool:
        return self.run is not None and self.run.status == DAMAGED

    @property
    def training_status(self) -> str:
        """How far the job's training came, whether or not its folder was damaged since."""
        if self.status == DAMAGED and self.run:
            return self.run.training_status
        return self.status

    @property
    def has_finished(self) -> bool:
        return self.training_status == FINISHED

    @property
    def has_failed(self) -> bool:
        return self.training_status == FAILED

    @property
    def outline(self) -> RunOutline:
        return self.run.outline if self.run else RunOutline()

    @property
    def seed(self) -> str | None:
        """The job's recorded `train.seed` as text, or None if it recorded none."""
        return str(self.recorded[SEED]) if SEED in self.recorded else None

    @property
    def ranked_by(self) -> str | None:
        """The name of the figure that ranks the runs of the job's recipe, or None if the recipe is unknown."""
        name = recorded_ranked_by(self.outline)
        if name not in ("loss", "reward_accuracy"):
            return None
        return name

    def score(self, objective: Objective) -> float | None:
        """Return the job's figure as it was measured, or None if the job has no finite one."""
        return self.figures.get(objective.name)

    def counted_score(self, objective: Objective) -> float | None:
        """Return the figure that counts towards the job's place and its group's mean, if it has one."""
        if self.is_no_gain(objective):
            return CHANCE_ACCURACY
        return self.score(objective)

    def is_no_gain(self, objective: Objective) -> bool:
        """Return whether the job's figure is a reward accuracy whose margins are too small for it to count."""
        if objective.name != "reward_accuracy" or self.score(objective) is None:
            return False
        return self.run is not None and self.run.margins_near_zero

    def setting(self, key: str) -> str | None:
        """Return the job's value of a setting as text, or None if it is unknown.

        The value that was swept comes before the one in the run's config. The value of a group, such as `adapter`,
        is the group's `name`.
        """
        if key in self.swept:
            return hide_in_tree({key: self.swept[key]})[key]
        for name in (key, f"{key}.name"):
            if name in self.recorded:
                return str(self.recorded[name])
        return None


def jobs_of_outcomes(folder: Path, outcomes: Sequence[JobOutcome]) -> list[Job]:
    """Return the jobs that one command has just run in a sweep's folder."""
    jobs = []
    for outcome in outcomes:
        if outcome.folder is None:
            jobs.append(Job(outcome.settings, outcome.status, outcome.error))
            continue
        run = read_run(Path(outcome.folder))
        name = run.folder.name
        if run.folder.is_relative_to(folder.resolve()):
            name = str(run.folder.relative_to(folder.resolve()))
        jobs.append(Job(outcome.settings, outcome.status, outcome.error, run, name, _read_digests(run)))
    return jobs


def read_jobs(folder: Path, damage: list[str]) -> list[Job]:
    """Return a job for each run below a folder. Add a warning to `damage` for each file that cannot be used."""
    jobs = [read_job(folder, run_folder) for run_folder in find_runs(folder, is_run=may_be_run)]
    damage.extend(damage_warnings(jobs))
    return jobs


def read_job(folder: Path, run_folder: Path) -> Job:
    """Return the job of a run that lies below a folder."""
    run = _read_any_run(run_folder)
    return Job(run.outline.swept, run.status, run.error, run, str(run_folder.relative_to(folder)), _read_digests(run))


def damage_warnings(jobs: Sequence[Job]) -> list[str]:
    """Return a warning for each file of these jobs that cannot be used.

    Runs with the same damage share a warning, since a copy of a folder may lack the weights of every run.
    """
    names_by_warning = defaultdict(list)
    for job in jobs:
        if job.run:
            for warning in job.run.damage:
                names_by_warning[warning].append(job.name)
    return [f"{some_of(names, _MAX_NAMES)}: {warning}" for warning, names in names_by_warning.items()]


def some_of(names: Sequence[str], limit: int) -> str:
    """Return the first few names, and how many more there are."""
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit} more"
    return text


def read_jobs_without_runs(folder: Path, jobs: Sequence[Job], damage: list[str]) -> list[Job]:
    """Return the jobs in a sweep's failures.json that are not among `jobs`, as they failed before they had a folder."""
    stored = read_stored(_Failures.model_validate, folder / SWEEP_FAILURES, damage)
    if stored is None:
        return []

    missing = []
    for failure in stored.failures:
        failed = Job(failure.settings, "failed", failure.error)
        # Comparing `swept` would not do, because `resume=` writes a run's config anew without the swept keys.
        if not any(all(job.setting(key) == failed.setting(key) for key in failed.swept) for job in jobs):
            missing.append(failed)
    return missing


def read_objective(folder: Path, damage: list[str]) -> Objective | None:
    """Return the objective of the last command of a sweep, or None if its folder records none."""
    stored = read_stored(_SweepSettings.model_validate, folder / SWEEP_SETTINGS, damage)
    if stored is None:
        return None
    try:
        return parse_objective(stored.objective, "loss")
    except UserError:
        damage.append(f"{SWEEP_SETTINGS} has an unknown objective, {stored.objective}, so the recipe's is used.")
        return None


def _read_any_run(folder: Path) -> ReportedRun:
    """Read a run. One that is of a newer format is returned empty, so that it does not stop the others."""
    try:
        return read_run(folder)
    except NewerFormatError as error:
        return ReportedRun(folder, NEWER, RunOutline(), {}, None, None, [str(error)])


def _read_digests(run: ReportedRun) -> dict[str, str]:
    """Return the digests of a run's rows, weights and code, each under the section of the config that names them."""
    digests = {}
    if run.outline.data_fingerprint:
        digests["dataset"] = run.outline.data_fingerprint
    if not run.settings:
        return digests

    with suppress(OSError, IndexError, RecursionError, *RECORD_ERRORS):  # the run is then known by its settings alone
        result = load_yaml((run.folder / CONFIG).read_text(encoding="utf-8"))["run"]["result"]
        digests["model"] = str(result["model"])
        for key in ("teacher", "rewards", "recipe_code"):
            if key in result:
                digests[key] = digest_of(result[key])
        if result["plugins"]:
            digests["plugins"] = digest_of([code for code, _options in result["plugins"]])
    return digests
