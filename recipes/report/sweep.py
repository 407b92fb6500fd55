"""Ends a sweep with its table and its report, and prints the tables of `report`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.table import Table

from recipes.cli.sweep import JobOutcome
from recipes.report.comparison import Comparison
from recipes.report.differences import find_differences
from recipes.report.facts import sweep_facts
from recipes.report.ranking import Ranking, Standing, rank_folder, rank_outcomes
from recipes.report.search import SearchRecord
from recipes.report.tables import RankingTable, group_table, job_table, remarks, score_or_status
from recipes.report.writing import warning_on_failure, write_report
from recipes.run_folder.folder import REPORT, is_sweep_folder
from recipes.run_folder.objective import Objective
from recipes.terminal.console import console, plain, say, warn

_MAX_NAMES = 12  # of what differs, in one line. The page has all


def close_sweep(folder: Path, outcomes: Sequence[JobOutcome], objective: Objective) -> None:
    """Print the ranking of the jobs that have just run, and write the report in the sweep's folder."""
    show_ranking(rank_outcomes(folder, outcomes, objective))
    if is_sweep_folder(folder):
        with warning_on_failure(folder / REPORT):
            write_report(folder, rank_folder(folder, str(objective)))
            say(f"The sweep's report is {folder / REPORT}")


def show_ranking(ranking: Ranking) -> None:
    """Print the table of a sweep's groups or jobs, its warnings, what it has shown, and where to find a good run."""
    if ranking.ranks_groups:
        _show_table(group_table(ranking, ranking.group_keys))
    else:
        _show_table(job_table(ranking, ranking.keys))
    for warning in ranking.warnings:
        warn(warning)
    for sentence in ranking.sentences:
        say(sentence)
    if ranking.search:
        _show_search(ranking.search)
    else:
        _show_best_folder(ranking)


def ranking_facts(ranking: Ranking) -> dict[str, Any]:
    """Return what `json=true` prints about a sweep. For the trials of `tune`, add the search's record and result."""
    facts = sweep_facts(ranking)
    search = ranking.search
    if search:
        text = " ".join([search.headline, *search.sentences])
        facts["search"] = {**search.model_dump(mode="json"), "text": text}
    return facts


def show_comparison(comparison: Comparison) -> None:
    """Print a table for each set of runs that can be compared, then the other runs, and the names of what differs."""
    for run_set in comparison.sets:
        say(run_set.title, "bold")
        _show_table(replace(job_table(run_set.ranking, keys=()), setting_headings=["run"]))
        if run_set.ranking.ranks_groups:
            for sentence in run_set.ranking.sentences:
                say(sentence)
        say("")

    if comparison.others:
        say("Not ranked, since no other run was scored in the same way", "bold")
        for job, objective in comparison.others.items():
            score = job.counted_score(objective)
            label = "" if score is None else f"{objective.label} "
            figure = score_or_status(objective, score, job.status)
            say(f"  {job.name}: {label}{figure}  {remarks([job], objective)}".rstrip())
        say("")

    for topic, variations in find_differences(comparison.jobs).items():
        names = [variation.name for variation in variations]
        if len(names) > _MAX_NAMES:
            names[_MAX_NAMES:] = [f"and {len(names) - _MAX_NAMES} more"]
        if names:
            say(f"Differences in {topic}: {', '.join(names)}")


def _show_search(search: SearchRecord) -> None:
    """Print whether a search's winner beat the default settings, and the figures behind that."""
    say(f"\n{search.headline}", "bold")
    for sentence in search.sentences:
        say(sentence)


def _show_table(contents: RankingTable) -> None:
    """Print a table with the place, the settings and the figures of each job or group."""
    setting_headings = contents.setting_headings
    if _width(contents) > console.width:  # a key then has its section on a line of its own
        setting_headings = [heading.replace(".", ".\n", 1) for heading in setting_headings]

    table = Table(box=None, header_style="bold")
    table.add_column("#", justify="right", no_wrap=True)
    for heading in setting_headings:
        table.add_column(plain(heading), overflow="fold")
    for heading in contents.figure_headings:
        table.add_column(plain(heading), justify="right", no_wrap=True)

    for row in contents.rows:
        cells = [row.standing.place or "", *row.settings, *row.figures]
        table.add_row(*[plain(cell) for cell in cells], style=_row_style(row.standing))
    console.print(table)


def _width(contents: RankingTable) -> int:
    """Return the number of characters across that a table takes if nothing in it wraps."""
    lines = [["##", *contents.setting_headings, *contents.figure_headings]]
    lines.extend(["", *row.settings, *row.figures] for row in contents.rows)
    return sum(max(len(cell) for cell in column) + 2 for column in zip(*lines, strict=True))


def _row_style(standing: Standing) -> str:
    """Return the style of a row in the table: green for the first place, and red if only errors came of it."""
    if standing.place == 1:
        return "bold green"
    if all(job.error for job in standing.group.jobs):
        return "red"
    return ""


def _show_best_folder(ranking: Ranking) -> None:
    """Print the folder of the best job. Of several seeds the best is only the luckiest, so name the middle one.

    A damaged run is not named, since its weights may be gone.
    """
    firsts = [standing.group for standing in ranking.group_standings if standing.place == 1]
    if not firsts:
        return
    placed = [standing.job for standing in ranking.job_standings if standing.place]
    runs_by_group = [
        [job.run for job in placed if job.run and job in group.jobs and not job.is_damaged] for group in firsts
    ]
    runs = next((runs for runs in runs_by_group if runs), None)
    if runs is None:
        say("No folder is named as the best, since every run in first place is damaged.")
        return
    folder = runs[len(runs) // 2].folder

    if ranking.ranks_groups:
        say(f"A typical run of the first group is in {folder}")
    elif ranking.has_repeats:
        say(f"A typical run is in {folder}")
    elif len(firsts) > 1:
        say(f"One of the best is in {folder}")
    else:
        say(f"The best is in {folder}")
