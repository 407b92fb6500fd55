"""Ranks the jobs of a sweep by a held-out score, and finds the settings that tell them apart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipes.cli.sweep import JobOutcome
from recipes.config.recipes import find_recipe
from recipes.core.config import RECIPES
from recipes.core.margins import NO_GAIN
from recipes.report.records import ReportedRun, read_run, read_stored
from recipes.run_folder.folder import SWEEP_FAILURES, is_run_folder
from recipes.run_folder.schema import RunOutline, Stored

# The held-out scores by which jobs can be ranked, with their names for the user.
_METRIC_LABELS = {"loss": "held-out loss", "reward_accuracy": "reward accuracy"}
# The losses of two jobs that differ in one of these settings cannot be compared.
_SETTINGS_THAT_SCALE_THE_LOSS = (
    "train.beta",
    "train.desirable_weight",
    "train.undesirable_weight",
    "train.reward_weights",
    "teacher.name",
    "teacher.replies",
    "rewards",
)
# Jobs without a score are listed in this order of their status.
_STATUS_ORDER = ("finished", "running", "unfinished", "interrupted", "failed")
# The first part of a job's sort key.
_SCORED = 0
_SCORED_WITHOUT_MARGIN = 1
_UNSCORED = 2


class _Failure(Stored):
    """A failed job as failures.json lists it: the values of the swept keys, and the error."""

    settings: dict[str, str]
    error: str


class _Failures(Stored):
    """A sweep's failures.json."""

    failures: list[_Failure]


@dataclass(frozen=True)
class Job:
    """One job of a sweep."""

    swept: dict[str, str]  # the swept keys, with this job's values
    status: str
    error: str | None = None
    run: ReportedRun | None = None  # a job may fail before it has a folder

    def score(self, metric: str) -> float | None:
        """Return the job's final held-out score, or None if the job failed or has no finite score."""
        if self.run is None or self.status == "failed":
            return None
        score = self.run.final_score(metric)
        if score is None or not math.isfinite(score):
            return None
        return score

    def sort_key(self, metric: str) -> tuple[int, float]:
        """Return a key that sorts the best job first, which has the lowest loss or the highest accuracy.

        An accuracy on margins near zero comes after every other accuracy. Jobs without a score come last, by status.
        """
        score = self.score(metric)
        if score is None:
            if self.status in _STATUS_ORDER:
                return _UNSCORED, _STATUS_ORDER.index(self.status)
            return _UNSCORED, math.inf

        if metric == "loss":
            return _SCORED, score
        if self.margins_near_zero:
            return _SCORED_WITHOUT_MARGIN, -score
        return _SCORED, -score

    @property
    def margins_near_zero(self) -> bool:
        """Whether the job's reward margins are too small for its accuracy to count."""
        return self.run is not None and self.run.margins_near_zero

    def setting(self, key: str) -> str | None:
        """Return the job's value of a setting as text, or None if it is unknown.

        The value that was swept comes before the one in the run's config. The value of a group, such as `adapter`,
        is the group's `name`.
        """
        if key in self.swept:
            return self.swept[key]
        if self.run is None:
            return None
        for name in (key, f"{key}.name"):
            if name in self.run.settings:
                return str(self.run.settings[name])
        return None


@dataclass(frozen=True)
class Ranking:
    """The jobs of a sweep, ranked by one held-out score."""

    metric: str  # `loss` or `reward_accuracy`
    jobs: list[Job]  # the best first
    keys: list[str]  # of the settings that differ between the jobs
    warnings: list[str]

    @property
    def metric_label(self) -> str:
        return _METRIC_LABELS[self.metric]

    def place(self, job: Job) -> int | None:
        """Return a job's place, where 1 is the best, or None if it has no score. Equal scores share a place."""
        if job.score(self.metric) is None:
            return None
        sort_keys = [other.sort_key(self.metric) for other in self.jobs]
        return sort_keys.index(job.sort_key(self.metric)) + 1

    def shown_score(self, job: Job) -> str:
        """Return a job's score as a table shows it, or an empty string if the job has no score."""
        score = job.score(self.metric)
        if score is None:
            return ""
        if self.metric == "loss":
            return f"{score:.4f}"
        return f"{score:.1%}"

    def label(self, job: Job) -> str:
        """Return a name for a job: the settings that tell it from the others, or else the name of its folder."""
        overrides = []
        for key in self.keys:
            value = job.setting(key)
            if value is not None:
                overrides.append(f"{key}={value}")

        if overrides:
            return " ".join(overrides)
        if job.run:
            return job.run.folder.name
        return "the only job"


def rank_outcomes(outcomes: Sequence[JobOutcome]) -> Ranking:
    """Rank the jobs that one sweep command has just run."""
    jobs = []
    for outcome in outcomes:
        run = None
        if outcome.folder:
            run = read_run(Path(outcome.folder))
        jobs.append(Job(outcome.settings, outcome.status, outcome.error, run))
    return _rank(jobs, damage=[])


def rank_folder(folder: Path) -> Ranking:
    """Rank all the jobs in a sweep's folder, from however many commands, including those that left no run."""
    runs = [read_run(child) for child in sorted(folder.iterdir()) if is_run_folder(child)]
    jobs = [_job_of_run(run) for run in runs]
    damage: list[str] = []
    for run in runs:
        damage.extend(f"{run.folder.name}: {warning}" for warning in run.damage)

    failures_file = read_stored(_Failures.model_validate, folder / SWEEP_FAILURES, damage)
    if failures_file:
        for failure in failures_file.failures:
            if not any(_is_same_job(job, failure) for job in jobs):
                jobs.append(Job(failure.settings, "failed", failure.error))
    return _rank(jobs, damage)


def _job_of_run(run: ReportedRun) -> Job:
    """Return a run as a job of its sweep. A run that finished far worse than it began counts as failed."""
    if run.verdict and run.verdict.failed and run.status == "finished":
        return Job(run.outline.swept, "failed", run.verdict.text, run)
    error = run.summary.error if run.summary else None
    return Job(run.outline.swept, run.status, error, run)


def _is_same_job(job: Job, failure: _Failure) -> bool:
    """Return whether a job has a run with the settings of this entry of failures.json.

    Comparing `job.swept` would not do, because `resume=` writes a run's config anew without the swept keys.
    """
    if job.run is None:
        return False
    return all(job.setting(key) == value for key, value in failure.settings.items())


def _rank(jobs: list[Job], damage: list[str]) -> Ranking:
    """Sort jobs by the score of their recipe. `damage` has the warnings about files that could not be read."""
    metric = _common_metric(jobs)
    jobs = sorted(jobs, key=lambda job: job.sort_key(metric))
    warnings = [*_ranking_warnings(jobs, metric), *damage]
    return Ranking(metric, jobs, _differing_keys(jobs), warnings)


def _common_metric(jobs: Sequence[Job]) -> str:
    """Return the score by which the recipes of all these jobs are ranked, or `loss` if they do not agree on one."""
    metrics = set()
    for job in jobs:
        if job.run and job.run.outline.recipe:
            metrics.add(_metric_of_recipe(job.run.outline))
    if len(metrics) == 1:
        return metrics.pop()
    return "loss"


def _metric_of_recipe(outline: RunOutline) -> str:
    """Return the name of the held-out score by which the runs of this run's recipe are ranked."""
    if outline.ranked_by and outline.ranked_by in _METRIC_LABELS:
        return outline.ranked_by
    if outline.recipe in RECIPES:
        return find_recipe(outline.recipe).ranked_by
    return "loss"


def _differing_keys(jobs: Sequence[Job]) -> list[str]:
    """Return the keys of the settings that differ between jobs: first the swept keys, and then any others.

    A swept group, such as `model`, stands for all of its keys, so those are left out.
    """
    swept_keys: dict[str, Any] = {}  # these two are used as sets that keep their order
    config_keys: dict[str, Any] = {}
    jobs_with_config = []
    for job in jobs:
        swept_keys.update(job.swept)
        if job.run and job.run.settings:
            config_keys.update(job.run.settings)
            jobs_with_config.append(job)

    differing = [key for key in swept_keys if _differ_in(jobs, key)]
    for key in config_keys:
        group = key.partition(".")[0]
        if key not in swept_keys and group not in swept_keys and _differ_in(jobs_with_config, key):
            differing.append(key)
    return differing


def _differ_in(jobs: Sequence[Job], key: str) -> bool:
    """Return whether any two of the jobs have different values of a setting."""
    return len({job.setting(key) for job in jobs}) > 1


def _ranking_warnings(jobs: Sequence[Job], metric: str) -> list[str]:
    """Return a warning for each reason why ranking these jobs by `metric` may mislead."""
    scored_runs = [job.run for job in jobs if job.run and job.score(metric) is not None]
    warnings = [_different_rows_warning(scored_runs)]
    if metric == "loss":
        warnings.append(_different_loss_warning(scored_runs))
    if metric == "reward_accuracy":
        warnings.append(_small_margins_warning(jobs))
    warnings.append(_missing_score_warning(jobs, metric))
    return [warning for warning in warnings if warning]


def _different_rows_warning(runs: Sequence[ReportedRun]) -> str | None:
    """Return a warning if the runs were not all scored on the same held-out tokens."""
    digests = {run.held_out_digest for run in runs}
    verb = "were"
    if None in digests:  # a folder without an audit has only a digest of all its rows
        digests = {run.outline.data_fingerprint for run in runs}
        verb = "may have been"

    if len(digests) <= 1:
        return None
    return (
        f"the jobs {verb} scored on different held-out rows or tokens, so their scores cannot be compared. "
        "Give all one dataset.eval_path, and the same tokenizer, template and max_length."
    )


def _different_loss_warning(runs: Sequence[ReportedRun]) -> str | None:
    """Return a warning if the runs differ in a setting that changes what the loss measures."""
    for key in _SETTINGS_THAT_SCALE_THE_LOSS:
        values = {str(run.settings.get(key)) for run in runs}
        if len(values) > 1:
            return f"the jobs differ in {key}, which changes what the loss means. Compare them by `evaluate against=`."
    return None


def _small_margins_warning(jobs: Sequence[Job]) -> str | None:
    """Return a warning if the reward margins of any job are too small for its accuracy to count."""
    count = sum(job.margins_near_zero for job in jobs)
    if count == 0:
        return None
    return f"in {count} of the jobs {NO_GAIN}. Those jobs come last. A higher train.learning_rate may help."


def _missing_score_warning(jobs: Sequence[Job], metric: str) -> str | None:
    """Return a warning if any job finished without the held-out score that ranks the jobs."""
    count = sum(job.status == "finished" and job.score(metric) is None for job in jobs)
    if count == 0:
        return None
    verb = "has" if count == 1 else "have"
    return (
        f"{count} of the finished jobs {verb} no {_METRIC_LABELS[metric]} to be ranked by. "
        "Hold rows out with dataset.eval_fraction or dataset.eval_path."
    )
