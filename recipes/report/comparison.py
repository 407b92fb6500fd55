"""Compares the runs below any folder. Runs are ranked only against those whose figures measure the same thing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from recipes.report.comparable import yardstick_of
from recipes.report.jobs import Job, read_jobs
from recipes.report.ranking import Ranking, figure_of_recipe, missing_score_warnings, rank
from recipes.run_folder.folder import is_sweep_folder
from recipes.run_folder.objective import AUTO, Objective, parse_objective


@dataclass(frozen=True)
class RunSet:
    """Two or more runs whose figures can be compared."""

    title: str  # what the runs have in common
    ranking: Ranking


@dataclass(frozen=True)
class Comparison:
    """The runs below a folder."""

    sets: list[RunSet]  # the largest first
    others: dict[Job, Objective]  # the runs that can be compared with no other, each with the figure to show
    warnings: list[str]

    @property
    def jobs(self) -> list[Job]:
        """All the runs, in the order in which they are shown."""
        ranked = [job for run_set in self.sets for job in run_set.ranking.jobs]
        return [*ranked, *self.others]


def compare_folder(folder: Path, asked: str = "") -> Comparison:
    """Read the runs below a folder, and rank them within sets. `asked` is the value of any `objective=`."""
    warnings: list[str] = []
    jobs = read_jobs(folder, warnings)
    objectives = {job: parse_objective(asked or AUTO, figure_of_recipe([job])) for job in jobs}
    if asked not in ("", AUTO):
        warnings.extend(missing_score_warnings(folder, jobs, parse_objective(asked, "loss")))

    by_yardstick: dict[Hashable, list[Job]] = defaultdict(list)
    for job, objective in objectives.items():
        yardstick = yardstick_of(job, objective)
        is_known = yardstick.recipe and (yardstick.rows or not objective.is_held_out)
        by_yardstick[(objective, yardstick) if is_known else job].append(job)

    sets = []
    others = {}
    for members in sorted(by_yardstick.values(), key=lambda members: -len(members)):
        objective = objectives[members[0]]
        if len(members) == 1:
            others[members[0]] = objective
            continue
        ranking = rank(members, objective)
        if ranking.ranks_groups and not _are_of_one_sweep(members, folder):
            ranking = replace(ranking, findings={}, best=None)  # unrelated runs are no designed experiment
        sets.append(RunSet(_title(members, objective), ranking))
        warnings.extend(f"{sets[-1].title}: {warning}" for warning in ranking.warnings)
    return Comparison(sets, others, warnings)


def _are_of_one_sweep(jobs: Sequence[Job], folder: Path) -> bool:
    """Return whether one sweep's folder holds all these runs. Their names are their paths from `folder`."""
    shared_parents = set.intersection(*(set(Path(job.name).parents) for job in jobs))
    return any(is_sweep_folder(folder / parent) for parent in shared_parents)


def _title(jobs: Sequence[Job], objective: Objective) -> str:
    """Return what the runs of a set have in common: the recipe, and the rows that they were scored on."""
    title = f"{len(jobs)} {jobs[0].outline.recipe.upper()} runs"
    if not objective.is_held_out:
        return title

    audits = [job.run.audit for job in jobs if job.run and job.run.audit]
    sources = list(dict.fromkeys(audit.source for audit in audits))
    if len(sources) == 1:
        title += f" on {sources[0]}"
    if audits and audits[0].counts.held_out_rows:
        title += f", with the same {audits[0].counts.held_out_rows:,} held-out rows"
    return title
