"""A sweep's jobs, the best first, with the settings that tell them apart."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from recipes.cli.sweep import JobOutcome
from recipes.config.recipes import find_recipe
from recipes.core.config import RECIPES
from recipes.core.margins import NO_GAIN
from recipes.report.records import ReportedRun, read_run, read_stored
from recipes.run_folder.folder import SWEEP_FAILURES, is_run_folder
from recipes.run_folder.schema import RunOutline, Stored

_LABELS = {"loss": "held-out loss", "reward_accuracy": "reward accuracy"}
_SCALE_THE_LOSS = ["train.beta", "train.desirable_weight", "train.undesirable_weight", "train.reward_weights"]
_SCALE_THE_LOSS += ["teacher.name", "teacher.replies", "rewards"]
_WITHOUT_SCORE = ("finished", "running", "unfinished", "interrupted", "failed")


class _Failure(Stored):
    settings: dict[str, str]
    error: str


class _Failures(Stored):
    failures: list[_Failure]


@dataclass(frozen=True)
class Job:
    swept: dict[str, str]
    status: str
    error: str | None = None
    run: ReportedRun | None = None  # a job may fail before it has a folder

    def score(self, metric: str) -> float | None:
        summary = self.run.summary if self.run else None
        score = summary.score_after(metric) if summary else None
        return score if score is not None and math.isfinite(score) and self.status != "failed" else None

    def standing(self, metric: str) -> tuple[int, float]:
        """What jobs are sorted by, the least first. An accuracy on margins near zero comes after any other."""
        score = self.score(metric)
        if score is None:
            return 2, _WITHOUT_SCORE.index(self.status) if self.status in _WITHOUT_SCORE else math.inf
        if metric == "loss":
            return 0, score
        return int(self.has_no_margin), -score

    @property
    def has_no_margin(self) -> bool:
        return bool(self.run and self.run.verdict and self.run.verdict.margins_near_zero)

    def setting(self, key: str) -> str | None:
        settings = self.run.settings if self.run else {}
        known = (str(settings[name]) for name in (key, f"{key}.name") if name in settings)
        return self.swept.get(key, next(known, None))


@dataclass(frozen=True)
class Ranking:
    metric: str
    jobs: list[Job]
    keys: list[str]  # of the settings that differ
    warnings: list[str]

    @property
    def metric_label(self) -> str:
        return _LABELS[self.metric]

    def place(self, job: Job) -> int | None:
        """Jobs with equal scores share one."""
        if job.score(self.metric) is None:
            return None
        return [other.standing(self.metric) for other in self.jobs].index(job.standing(self.metric)) + 1

    def shown_score(self, job: Job) -> str:
        score = job.score(self.metric)
        return "" if score is None else format(score, ".4f" if self.metric == "loss" else ".1%")

    def label(self, job: Job) -> str:
        told = (f"{key}={value}" for key in self.keys if (value := job.setting(key)) is not None)
        return " ".join(told) or (job.run.folder.name if job.run else "the only job")


def rank_outcomes(outcomes: Sequence[JobOutcome]) -> Ranking:
    """The jobs of one command."""
    jobs = [
        Job(one.settings, one.status, one.error, read_run(Path(one.folder)) if one.folder else None) for one in outcomes
    ]
    return _ranked(jobs, [])


def rank_folder(folder: Path) -> Ranking:
    """All that a sweep's folder holds, from however many commands."""
    runs = [read_run(child) for child in sorted(folder.iterdir()) if is_run_folder(child)]
    jobs = list(map(_job_of, runs))
    damage = [f"{run.folder.name}: {note}" for run in runs for note in run.damage]
    listed = read_stored(_Failures.model_validate, folder / SWEEP_FAILURES, damage)
    for failure in listed.failures if listed else ():
        if not any(_is_run_of(job, failure) for job in jobs):
            jobs.append(Job(failure.settings, "failed", failure.error))
    return _ranked(jobs, damage)


def _job_of(run: ReportedRun) -> Job:
    if run.verdict and run.verdict.failed and run.status == "finished":
        return Job(run.outline.swept, "failed", run.verdict.text, run)
    return Job(run.outline.swept, run.status, run.summary.error if run.summary else None, run)


def _is_run_of(job: Job, failure: _Failure) -> bool:
    """`resume=` writes a run's config anew, without what was swept."""
    return job.run is not None and all(job.setting(key) == value for key, value in failure.settings.items())


def _ranked(jobs: list[Job], damage: list[str]) -> Ranking:
    known = (job.run.outline for job in jobs if job.run and job.run.outline.recipe)
    metrics = {_ranked_by(run) for run in known}
    metric = metrics.pop() if len(metrics) == 1 else "loss"
    jobs = sorted(jobs, key=lambda job: job.standing(metric))
    return Ranking(metric, jobs, _differing(jobs), [*_doubts(jobs, metric), *damage])


def _ranked_by(run: RunOutline) -> str:
    """Return the name of the held-out score by which runs of this one's recipe are ranked."""
    if run.ranked_by and run.ranked_by in _LABELS:
        return run.ranked_by
    if run.recipe in RECIPES:
        return find_recipe(run.recipe).ranked_by
    return "loss"


def _differing(jobs: Sequence[Job]) -> list[str]:
    """What was swept, then whatever else differs. A swept group, such as `model`, stands for all its keys."""
    swept = dict.fromkeys(key for job in jobs for key in job.swept)
    configured = [job for job in jobs if job.run and job.run.settings]
    others = dict.fromkeys(key for job in configured if job.run for key in job.run.settings)
    unexplained = (key for key in others if key not in swept and key.partition(".")[0] not in swept)
    return [
        *(key for key in swept if len({job.setting(key) for job in jobs}) > 1),
        *(key for key in unexplained if len({job.setting(key) for job in configured}) > 1),
    ]


def _doubts_about_rows(scored: Sequence[ReportedRun]) -> Iterator[str]:
    digests = {run.audit.held_out_digest if run.audit else None for run in scored}
    hedge = "were"
    if None in digests:  # a folder without an audit has only a digest of all its rows
        digests, hedge = {run.outline.data_fingerprint for run in scored}, "may have been"
    if len(digests) > 1:
        yield (
            f"the jobs {hedge} scored on different held-out rows or tokens, so their scores cannot be compared. "
            "Give all one dataset.eval_path, and the same tokenizer, template and max_length."
        )


def _doubts(jobs: Sequence[Job], metric: str) -> Iterator[str]:
    scored = [job.run for job in jobs if job.run and job.score(metric) is not None]
    yield from _doubts_about_rows(scored)
    scales = [key for key in _SCALE_THE_LOSS if len({str(run.settings.get(key)) for run in scored}) > 1]
    if scales and metric == "loss":
        yield f"the jobs differ in {scales[0]}, which changes what the loss means. Compare them by `evaluate against=`."
    without_margin = sum(job.has_no_margin for job in jobs)
    if without_margin and metric == "reward_accuracy":
        yield f"in {without_margin} of the jobs {NO_GAIN}. Those come last. A higher train.learning_rate may help."
    if unscored := sum(job.status == "finished" and job.score(metric) is None for job in jobs):
        yield (
            f"{unscored} of the finished jobs {'has' if unscored == 1 else 'have'} no {_LABELS[metric]} to be ranked "
            "by. Hold rows out with dataset.eval_fraction or dataset.eval_path."
        )
