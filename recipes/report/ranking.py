"""Ranks jobs, and their groups, by an objective."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from recipes.cli.sweep import JobOutcome
from recipes.core.errors import did_you_mean
from recipes.core.margins import NO_GAIN
from recipes.report.comparable import why_not_comparable
from recipes.report.findings import Evidence, Finding
from recipes.report.groups import (
    Group,
    describe,
    group_jobs,
    independent_keys,
    keys_of_groups,
    keys_of_jobs,
    keys_that_follow_the_seed,
)
from recipes.report.jobs import (
    Job,
    damage_warnings,
    jobs_of_outcomes,
    read_jobs,
    read_jobs_without_runs,
    read_objective,
)
from recipes.report.noise import interval_of_mean
from recipes.report.search import SearchRecord, job_of_trial, read_search
from recipes.run_folder.objective import AUTO, Objective, as_typed, parse_objective
from recipes.terminal.console import command_line

# Jobs without a score are listed in this order of their status.
_STATUS_ORDER = ("finished", "running", "unfinished", "interrupted", "failed")
_EQUAL_DIGITS = 12  # means that agree in this many digits are equal, whatever the order in which they were summed
_ONE_SEED = (
    "No setting has scores from two seeds, so any difference may be noise. "
    "To find out, sweep the settings with train.seed=1,2,3."
)


class _SortKey(NamedTuple):
    """What orders groups, the weightiest first. In each part, less is better."""

    has_no_score: bool
    cost: float
    is_no_gain: bool = False
    second_cost: float = 0.0


@dataclass(frozen=True)
class TieBreak:
    """The figure that orders jobs or groups whose objective is equal."""

    objective: Objective
    # A reward margin is `train.beta` times a gap in log-probability. Only the gap compares across betas.
    is_over_beta: bool = False

    @property
    def label(self) -> str:
        return "margin / beta" if self.is_over_beta else self.objective.label

    def mean(self, group: Group) -> float | None:
        """Return the mean of the figure over a group's jobs, or None if none of them has it."""
        values = []
        for job in group.jobs:
            value = job.score(self.objective)
            beta = job.recorded.get("train.beta")
            if value is not None and self.is_over_beta and isinstance(beta, int | float) and beta > 0:
                value /= beta
            if value is not None:
                values.append(value)
        return statistics.fmean(values) if values else None


@dataclass(frozen=True)
class Standing:
    """The place of a group, or of a single job, with the figures that earned it."""

    group: Group
    place: int | None  # 1 is the best. Without a score there is no place
    score: float | None  # the mean over the seeds, in which an accuracy on margins near zero counts as chance
    tie_break: float | None  # the second figure, only where it decided the place
    interval: tuple[float, float] | None  # the 95% interval of a group's mean

    @property
    def job(self) -> Job:
        """The first job, which in the standing of a single job is the only one."""
        return self.group.jobs[0]

    @property
    def status(self) -> str:
        """The status of the job that came furthest."""
        return min(self.group.jobs, key=_status_position).status


@dataclass(frozen=True)
class Ranking:
    """Jobs and their groups, ranked by one objective, and what can be concluded from them."""

    objective: Objective
    tie_break: TieBreak
    job_standings: list[Standing]  # the best first
    keys: list[str]  # of the settings that differ between the jobs
    group_standings: list[Standing]  # the best first
    group_keys: list[str]  # of the settings that differ between the groups
    has_repeats: bool  # whether any group has scores from several seeds
    best: Finding | None  # None if there is nothing to compare
    findings: dict[str, Finding]  # by the key of each setting that was varied
    warnings: list[str]
    search: SearchRecord | None = None  # if the jobs are the trials of `tune`

    @property
    def jobs(self) -> list[Job]:
        return [standing.job for standing in self.job_standings]

    @property
    def ranks_groups(self) -> bool:
        """Whether a table should show the groups, and not the jobs."""
        return self.has_repeats and len(self.group_standings) > 1

    @property
    def sentences(self) -> list[str]:
        """What can be concluded: a sentence on each setting, and then one on the best."""
        findings = [*self.findings.values(), self.best]
        return [finding.text for finding in findings if finding]

    def label(self, job: Job) -> str:
        """Return a name for a job: the settings that tell it from the others, or else the name of its folder."""
        return describe(job, self.keys) or job.name or "the only job"

    def group_label(self, group: Group) -> str:
        """Return a name for a group: the settings that tell it from the others, or else its first job's name."""
        return describe(group, self.group_keys) or group.jobs[0].name or "the only job"


def rank_outcomes(folder: Path, outcomes: Sequence[JobOutcome], objective: Objective) -> Ranking:
    """Rank the jobs that one command has just run in a sweep's folder."""
    jobs = jobs_of_outcomes(folder, outcomes)
    return rank(jobs, objective, missing_score_warnings(folder, jobs, objective))


def rank_folder(folder: Path, asked: str = "") -> Ranking:
    """Rank all the jobs in a sweep's folder, from however many commands, including those that left no run.

    `asked` is the value of `objective=`. Without one, the sweep's own objective is taken, or else the recipe's.
    The jobs of a search are the trials of its last command. Its other runs were scored on other rows.
    """
    damage: list[str] = []
    search = read_search(folder, damage)
    if search:
        jobs = [job_of_trial(folder, trial) for trial in search.trials]
        damage.extend(damage_warnings(jobs))
    else:
        jobs = read_jobs(folder, damage)
        jobs.extend(read_jobs_without_runs(folder, jobs, damage))

    objective = read_objective(folder, damage)
    if objective is None or asked not in ("", objective.name):
        objective = parse_objective(asked or AUTO, figure_of_recipe(jobs))
    elif asked:
        objective = parse_objective(asked, objective.name, higher_is_better=objective.higher_is_better)
    ranking = rank(jobs, objective, [*missing_score_warnings(folder, jobs, objective), *damage])
    if search is None:
        return ranking
    # Trials may differ in their devices too. The search's own sentences take the place of the one on the best.
    keys = list(search.start)
    return replace(ranking, search=search, keys=keys, group_keys=keys, best=None)


def figure_of_recipe(jobs: Sequence[Job]) -> str:
    """Return the figure by which the recipes of all these jobs are ranked, or `loss` if they do not agree on one."""
    names = {job.ranked_by for job in jobs if job.ranked_by}
    if len(names) == 1:
        return names.pop()
    return "loss"


def rank(jobs: Sequence[Job], objective: Objective, warnings: Sequence[str] = ()) -> Ranking:
    """Rank jobs and their groups. `warnings` come after those that the ranking itself gives rise to."""
    followers = keys_that_follow_the_seed(jobs)
    tie_break = _choose_tie_break(objective, figure_of_recipe(jobs))
    job_standings = _standings([Group([job]) for job in jobs], objective, tie_break)
    group_standings = _standings(group_jobs(jobs, followers), objective, tie_break)
    groups = [standing.group for standing in group_standings]
    keys = keys_of_jobs(jobs, followers)
    group_keys = keys_of_groups(groups, keys, followers)

    has_repeats = any(standing.interval for standing in group_standings)
    best = None
    findings = {}
    if has_repeats and len(groups) > 1:
        varied_keys = independent_keys(groups, group_keys)
        evidence = Evidence(groups, objective, varied_keys, followers)
        best = evidence.about_the_best()
        findings = {key: evidence.about_setting(key) for key in varied_keys}
    elif has_repeats:
        best = _about_the_only_group(group_standings[0], objective)
    elif sum(standing.place is not None for standing in group_standings) > 1:
        best = Finding("unknown", _ONE_SEED)

    warnings = [*why_not_comparable(jobs, objective, followers), *_small_margins_warnings(jobs, objective), *warnings]
    return Ranking(
        objective, tie_break, job_standings, keys, group_standings, group_keys, has_repeats, best, findings, warnings
    )


def _choose_tie_break(objective: Objective, figure_of_recipe: str) -> TieBreak:
    """Return the recipe's own figure, or if that is the objective, the next best that compares its runs."""
    if objective.name != figure_of_recipe:
        return TieBreak(parse_objective(AUTO, figure_of_recipe))
    if objective.name == "reward_accuracy":
        return TieBreak(Objective("reward_margin", higher_is_better=True), is_over_beta=True)
    return TieBreak(Objective("token_accuracy", higher_is_better=True))


def _standings(groups: Sequence[Group], objective: Objective, tie_break: TieBreak) -> list[Standing]:
    """Return the standing of each group, the best first. Groups that are equal in both figures share a place."""
    sort_keys = {group: _sort_key(group, objective, tie_break) for group in groups}
    ordered_keys = sorted(sort_keys.values())

    standings = []
    for group in sorted(groups, key=lambda group: sort_keys[group]):
        sort_key = sort_keys[group]
        score = group.mean(objective)
        if score is None:
            standings.append(Standing(group, None, None, None, None))
            continue

        tie_was_broken = any(other[:-1] == sort_key[:-1] and other != sort_key for other in ordered_keys)
        second_figure = tie_break.mean(group) if tie_was_broken else None
        place = ordered_keys.index(sort_key) + 1
        standings.append(Standing(group, place, score, second_figure, _interval(group, objective)))
    return standings


def _sort_key(group: Group, objective: Objective, tie_break: TieBreak) -> _SortKey:
    """Return a key that sorts the best group first.

    An accuracy on margins near zero counts as chance, and comes after an equal one that was really scored.
    Groups without a score come last, by status.
    """
    mean = group.mean(objective)
    if mean is None:
        return _SortKey(has_no_score=True, cost=min(_status_position(job) for job in group.jobs))

    scored_jobs = [job for job in group.jobs if job.score(objective) is not None]
    is_no_gain = all(job.is_no_gain(objective) for job in scored_jobs)
    second_figure = tie_break.mean(group)
    second_cost = math.inf if second_figure is None else tie_break.objective.cost(second_figure)
    return _SortKey(False, _rounded(objective.cost(mean)), is_no_gain, _rounded(second_cost))


def _rounded(value: float) -> float:
    return float(f"{value:.{_EQUAL_DIGITS}g}")


def _status_position(job: Job) -> int:
    if job.status in _STATUS_ORDER:
        return _STATUS_ORDER.index(job.status)
    return len(_STATUS_ORDER)


def _interval(group: Group, objective: Objective) -> tuple[float, float] | None:
    """Return the 95% interval of a group's mean, if it has several seeds. That of a share stays within 0 and 1."""
    scores = list(group.scores(objective).values())
    interval = interval_of_mean(scores, group.resolution(objective))
    if interval and objective.is_share and all(0 <= score <= 1 for score in scores):
        return max(interval[0], 0.0), min(interval[1], 1.0)
    return interval


def _about_the_only_group(standing: Standing, objective: Objective) -> Finding:
    """Say what a sweep over nothing but the seed has measured."""
    assert standing.score is not None
    assert standing.interval is not None
    low, high = (objective.show(end) for end in standing.interval)
    return Finding(
        "unknown",
        "The jobs differ only in their seed, so their order is noise. "
        f"Their mean is {objective.show(standing.score)} (95% interval {low} to {high}).",
    )


def _small_margins_warnings(jobs: Sequence[Job], objective: Objective) -> list[str]:
    """Return a warning if the reward margins of any job are too small for its accuracy to count."""
    count = sum(job.is_no_gain(objective) for job in jobs)
    if count == 0:
        return []
    return [
        f'in {count} of the jobs {NO_GAIN}. Those jobs are marked "near zero", and count as 50%, which is chance. '
        "A higher train.learning_rate may help."
    ]


def missing_score_warnings(folder: Path, jobs: Sequence[Job], objective: Objective) -> list[str]:
    """Return a warning if any job finished without the figure that ranks the jobs, with what can be done about it."""
    finished = [job for job in jobs if job.has_finished]
    lacking = [job for job in finished if job.score(objective) is None]
    if not lacking:
        return []

    advice = ""
    if objective.is_held_out and any("loss" not in job.figures for job in lacking):
        advice = " Hold rows out with dataset.eval_fraction or dataset.eval_path."
    if len(lacking) < len(finished):
        verb = "has" if len(lacking) == 1 else "have"
        return [f"{len(lacking)} of the finished jobs {verb} no {objective.label} to be ranked by.{advice}"]

    warning = f"no finished job has the figure {objective.name}, so none is ranked."
    names = list(dict.fromkeys(name for job in finished for name in job.figures))
    if not names:
        return [warning + advice]
    command = command_line("report", f"run={folder}", f"objective={as_typed(names[0])}")
    return [
        f"{warning}{did_you_mean(objective.name, names)}{advice} The jobs have {', '.join(names)}. "
        f"To rank them by one of those, without training again: {command}"
    ]
