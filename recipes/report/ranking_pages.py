"""The pages of several runs: that of a sweep, and that of a comparison."""

from __future__ import annotations

import os
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from recipes.report.charts import Chart, Overlay, comparison_overlays, job_curves, overlaid_charts, sweep_overlays
from recipes.report.comparison import Comparison, RunSet
from recipes.report.differences import find_differences
from recipes.report.jobs import Job, some_of
from recipes.report.pages import Page, as_safe_text, group_by_section, render
from recipes.report.ranking import Ranking
from recipes.report.records import Series, read_metrics
from recipes.report.search import BEST_RUN, DEFAULT_RUN
from recipes.report.tables import RankingTable, group_table, job_table, remarks, run_table, score_or_status
from recipes.run_folder.curve import read_curve
from recipes.run_folder.folder import REPORT
from recipes.run_folder.objective import Objective

_COLOUR_COUNT = 8  # page/style.css has this many colours. What ranks lower is grey
_GREY = "series-rest"
_MAX_CHARTED_SETS = 12  # a browser is slow to draw more
_MAX_NAMED_JOBS = 2  # beside a value that differs in a sweep
_MAX_NAMED_RUNS = 12  # and in a comparison, where their marks are short
_EXACT_MATCH = "eval_exact_match"
_FINAL_RUNS = (BEST_RUN, DEFAULT_RUN)  # of a search


@dataclass(frozen=True)
class _Section:
    """The part of a comparison's page for one set of runs, or for the runs that are in no set."""

    letter: str
    jobs: list[Job]
    run_set: RunSet | None
    table: RankingTable | None
    charts: list[Chart]


def sweep_page(folder: Path, ranking: Ranking) -> Page:
    """Return the page of a sweep: what it has shown, its groups and jobs, their curves, and their settings."""
    warnings = list(ranking.warnings)
    colours = _colours_of_ranking(ranking)
    labels = {job: ranking.label(job) for job in ranking.jobs}
    overlays = sweep_overlays(ranking.objective, samples_replies=_sample_replies(ranking.jobs))
    charts = _charts(overlays, labels, colours, warnings)

    legend = {}
    for standing in ranking.group_standings if ranking.ranks_groups else ranking.job_standings:
        if standing.job.run and colours[standing.job] != _GREY:
            label = ranking.group_label(standing.group) if ranking.ranks_groups else labels[standing.job]
            legend[colours[standing.job]] = label
    if any(job.run and colour == _GREY for job, colour in colours.items()):
        legend[_GREY] = "the rest"

    differences = _differences(ranking.jobs, lambda jobs: some_of([labels[job] for job in jobs], _MAX_NAMED_JOBS))
    del differences["settings"]  # the tables have them
    return render(
        "sweep",
        folder,
        charts,
        warnings,
        ranking=ranking,
        recipes=list(dict.fromkeys(job.outline.recipe for job in ranking.jobs if job.outline.recipe)),
        groups=group_table(ranking, ranking.group_keys) if ranking.ranks_groups else None,
        jobs=job_table(ranking, ranking.keys),
        colours=colours,
        legend=legend,
        links=_links_to_reports(ranking.jobs),
        run_links={name: f"./{name}/{REPORT}" for name in _FINAL_RUNS if os.access(folder / name / REPORT, os.R_OK)},
        differences=differences,
        sections=group_by_section(_shared_settings(ranking.jobs)),
    )


def comparison_page(folder: Path, comparison: Comparison) -> Page:
    """Return the page that compares the runs below a folder: each set with its curves, and then what differs.

    Each run has a short mark, such as `B2` for the second run of the second set, by which the page refers to it.
    """
    members = [run_set.ranking.jobs for run_set in comparison.sets]
    colours = {}
    for ranked_set in comparison.sets:
        colours.update(_colours_of_ranking(ranked_set.ranking))
    if comparison.others:
        members.append(list(comparison.others))
        colours.update({job: _colour(position) for position, job in enumerate(comparison.others, 1)})

    warnings = list(comparison.warnings)
    marks: dict[Job, str] = {}
    parts = []
    for index, jobs in enumerate(members):
        letter = string.ascii_uppercase[index % 26] * (index // 26 + 1)
        marks.update({job: f"{letter}{position}" for position, job in enumerate(jobs, 1)})
        run_set = comparison.sets[index] if index < len(comparison.sets) else None

        charts = []
        if index < _MAX_CHARTED_SETS:
            objective = run_set.ranking.objective if run_set else Objective("loss", higher_is_better=False)
            overlays = comparison_overlays(objective, samples_replies=_sample_replies(jobs))
            labels = {job: f"{marks[job]} {job.name}" for job in jobs}
            charts = [replace(chart, steps_axis=index) for chart in _charts(overlays, labels, colours, warnings)]
        parts.append(_Section(letter, jobs, run_set, run_table(run_set.ranking) if run_set else None, charts))

    return render(
        "comparison",
        folder,
        [chart for part in parts for chart in part.charts],
        warnings,
        comparison=comparison,
        parts=parts,
        marks=marks,
        colours=colours,
        score_or_status=score_or_status,
        remarks=remarks,
        links=_links_to_reports(comparison.jobs),
        differences=_differences(comparison.jobs, lambda jobs: _marks_in_short(jobs, parts, marks)),
        sections=group_by_section(_shared_settings(comparison.jobs)),
    )


def _colours_of_ranking(ranking: Ranking) -> dict[Job, str]:
    """Return the colour of each job. Where groups are ranked, the jobs of a group share one."""
    standings = ranking.group_standings if ranking.ranks_groups else ranking.job_standings
    return {job: _colour(position) for position, standing in enumerate(standings, 1) for job in standing.group.jobs}


def _colour(position: int) -> str:
    return f"series-{position}" if position <= _COLOUR_COUNT else _GREY


def _sample_replies(jobs: Sequence[Job]) -> bool:
    """Return whether all the runs learn from rewards for the replies that they sample."""
    return all(job.recorded.get("rewards") for job in jobs if job.recorded)


def _charts(
    overlays: Sequence[Overlay], labels: Mapping[Job, str], colours: Mapping[Job, str], warnings: list[str]
) -> list[Chart]:
    """Read the metrics of the jobs in `labels`, and return their charts. Add a warning for each damaged log."""
    keys = {overlay.key for overlay in overlays}
    curves_of_jobs = []
    for job, label in labels.items():
        if job.run is None:
            continue
        damage: list[str] = []
        metrics = read_metrics(job.run.folder, keys.__contains__, damage)
        warnings.extend(f"{label}: {warning}" for warning in damage)
        if _EXACT_MATCH in keys and _EXACT_MATCH not in metrics:
            metrics[_EXACT_MATCH] = _exact_match_series(job.run.folder)
        curves_of_jobs.append(job_curves(metrics, overlays, as_safe_text(label), colours[job], len(labels)))
    return overlaid_charts(overlays, curves_of_jobs)


def _exact_match_series(folder: Path) -> Series:
    """Return a run's held-out exact match by step, which is in curve.json and not among the logged metrics."""
    curve = read_curve(folder)
    steps = sorted(curve.exact_matches) if sum(curve.rows) else []
    return Series(steps, [curve.exact_match(step) for step in steps])


def _differences(
    jobs: Sequence[Job], name_jobs: Callable[[Sequence[Job]], str]
) -> dict[str, dict[str, list[tuple[str, str]]]]:
    """Return, by topic and then by what differs, each value with words for the jobs that have it."""
    differences: dict[str, dict[str, list[tuple[str, str]]]] = {}
    for topic, variations in find_differences(jobs).items():
        differences[topic] = {}
        for variation in variations:
            values = [(value, name_jobs(having)) for value, having in variation.jobs_by_value.items()]
            differences[topic][variation.name] = values
    return differences


def _marks_in_short(jobs: Sequence[Job], parts: Sequence[_Section], marks: Mapping[Job, str]) -> str:
    """Return the marks of some runs, with "all of A" in place of those of a whole set."""
    wanted = set(jobs)
    names = []
    for part in parts:
        if len(part.jobs) > 1 and wanted.issuperset(part.jobs):
            names.append(f"all of {part.letter}")
        else:
            names.extend(marks[job] for job in part.jobs if job in wanted)
    return some_of(names, _MAX_NAMED_RUNS)


def _shared_settings(jobs: Sequence[Job]) -> dict[str, Any]:
    """Return the settings that have the same value in every job that recorded any."""
    recorded = [job.recorded for job in jobs if job.recorded]
    if not recorded:
        return {}
    return {
        key: value
        for key, value in recorded[0].items()
        if all(key in settings and settings[key] == value for settings in recorded)
    }


def _links_to_reports(jobs: Sequence[Job]) -> dict[Job, str]:
    """Return the URL of each job's own report, relative to the page. Jobs that have no report are left out."""
    links = {}
    for job in jobs:
        if job.run and os.access(job.run.folder / REPORT, os.R_OK):
            links[job] = f"./{quote(job.name, errors='surrogateescape')}/{REPORT}"
    return links
