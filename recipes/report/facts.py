"""What `report json=true` prints about a sweep, or about the runs below a folder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from recipes.report.comparison import Comparison
from recipes.report.differences import find_differences
from recipes.report.jobs import SEED, Job
from recipes.report.ranking import Ranking, Standing
from recipes.run_folder.objective import Objective


def sweep_facts(ranking: Ranking) -> dict[str, Any]:
    """Return a sweep's objective, its jobs and groups with the best first, its verdicts, and what differs."""
    return {"kind": "sweep", **_ranking_facts(ranking), "differences": _difference_facts(ranking.jobs)}


def comparison_facts(comparison: Comparison) -> dict[str, Any]:
    """Return every run, a ranking of each set of runs that can be compared, and what differs."""
    runs = []
    sets = []
    for index, run_set in enumerate(comparison.sets):
        ranking = run_set.ranking
        sets.append({"title": run_set.title, **_ranking_facts(ranking)})
        for standing in ranking.job_standings:
            runs.append(_run_facts(standing.job, ranking.objective) | {"set": index, "place": standing.place})
    for job, objective in comparison.others.items():
        runs.append(_run_facts(job, objective) | {"set": None, "place": None})
    return {"kind": "comparison", "runs": runs, "sets": sets, "differences": _difference_facts(comparison.jobs)}


def _ranking_facts(ranking: Ranking) -> dict[str, Any]:
    return {
        "metric": ranking.objective.name,
        "higher_is_better": ranking.objective.higher_is_better,
        "tie_break_metric": ranking.tie_break.label,
        "jobs": [_job_facts(ranking, standing) for standing in ranking.job_standings],
        "groups": [_group_facts(ranking, standing) for standing in ranking.group_standings],
        "best": asdict(ranking.best) if ranking.best else None,
        "effects": [{"key": key, **asdict(finding)} for key, finding in ranking.findings.items()],
    }


def _job_facts(ranking: Ranking, standing: Standing) -> dict[str, Any]:
    job = standing.job
    return {
        "place": standing.place,
        "settings": {key: job.setting(key) for key in ranking.keys},
        "score": job.score(ranking.objective),
        "margins_near_zero": job.run is not None and job.run.margins_near_zero,
        "tie_break": standing.tie_break,
        "status": job.training_status,
        "is_damaged": job.is_damaged,
        "error": job.error,
        "output_dir": _output_dir(job),
    }


def _group_facts(ranking: Ranking, standing: Standing) -> dict[str, Any]:
    """Return the facts of a group. Its `seeds`, `scores` and `output_dirs` are of the jobs that have a score."""
    scored = [job for job in standing.group.jobs if job.score(ranking.objective) is not None]
    low, high = standing.interval or (None, None)
    return {
        "place": standing.place,
        "settings": {key: standing.group.setting(key) for key in ranking.group_keys},
        "mean": standing.score,
        "low": low,
        "high": high,
        "tie_break": standing.tie_break,
        "seeds": [job.recorded.get(SEED) for job in scored],
        "scores": [job.score(ranking.objective) for job in scored],
        "output_dirs": [_output_dir(job) for job in scored],
        "jobs_without_score": len(standing.group.jobs) - len(scored),
    }


def _run_facts(job: Job, objective: Objective) -> dict[str, Any]:
    return {
        "name": job.name,
        "output_dir": _output_dir(job),
        "recipe": job.outline.recipe or None,
        "status": job.status,
        "error": job.error,
        "metric": objective.name,
        "score": job.score(objective),
        "figures": job.figures,
        "tags": job.outline.tags,
        "notes": job.outline.notes,
        "experiment": job.outline.experiment,
        "commit": job.outline.commit,
    }


def _difference_facts(jobs: Sequence[Job]) -> dict[str, Any]:
    """Return, by topic and then by what differs, the value of each run under the run's name."""
    facts: dict[str, Any] = {}
    for topic, variations in find_differences(jobs).items():
        facts[topic] = {}
        for variation in variations:
            by_value = variation.jobs_by_value
            facts[topic][variation.name] = {job.name: value for value in by_value for job in by_value[value]}
    return facts


def _output_dir(job: Job) -> str | None:
    return str(job.run.folder.resolve()) if job.run else None
