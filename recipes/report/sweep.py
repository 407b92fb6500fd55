"""Ends a sweep: prints a table of its jobs, and writes its report."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from rich.table import Table

from recipes.cli.sweep import JobOutcome
from recipes.report.ranking import Job, Ranking, rank_outcomes
from recipes.report.writing import warning_on_failure, write_report
from recipes.run_folder.folder import REPORT, is_sweep_folder
from recipes.run_folder.objective import Objective
from recipes.terminal.console import console, plain, say, warn

_MAX_SETTING_COLUMNS = 3  # more columns would be too narrow to read in a terminal


def close_sweep(folder: Path, outcomes: Sequence[JobOutcome], objective: Objective) -> None:
    """Print the ranking of the jobs that have just run, and write the report in the sweep's folder."""
    show_ranking(rank_outcomes(outcomes))
    if is_sweep_folder(folder):
        with warning_on_failure(folder / REPORT):
            write_report(folder)
            say(f"The sweep's report is {folder / REPORT}")


def show_ranking(ranking: Ranking) -> None:
    """Print the table of a sweep's jobs, the warnings about their ranking, and the folder of the best run."""
    console.print(_ranking_table(ranking))
    for warning in ranking.warnings:
        warn(warning)

    best_runs = [job.run for job in ranking.jobs if job.run and ranking.place(job) == 1]
    if len(best_runs) > 1:
        say(f"One of the best is in {best_runs[0].folder}")
    elif best_runs:
        say(f"The best is in {best_runs[0].folder}")


def _ranking_table(ranking: Ranking) -> Table:
    """Return a table with each job's place, settings and score.

    If only a few settings differ between the jobs, each gets a column. Otherwise they share one column.
    """
    has_setting_columns = 0 < len(ranking.keys) <= _MAX_SETTING_COLUMNS
    headings = ranking.keys if has_setting_columns else ["job"]

    table = Table(box=None, header_style="bold")
    table.add_column("#", justify="right", no_wrap=True)
    for heading in headings:
        table.add_column(plain(heading), overflow="fold")
    table.add_column(ranking.metric_label, justify="right", no_wrap=True)

    for job in ranking.jobs:
        place = ranking.place(job)
        cells = [place or ""]
        if has_setting_columns:
            cells.extend(job.setting(key) or "" for key in ranking.keys)
        else:
            cells.append(ranking.label(job))
        cells.append(_score_or_status(ranking, job))
        table.add_row(*[plain(cell) for cell in cells], style=_row_style(job, place))
    return table


def _score_or_status(ranking: Ranking, job: Job) -> str:
    """Return a job's score as text. Without a score, return "none" if the job finished, and otherwise its status."""
    score = ranking.shown_score(job)
    if score:
        return score
    if job.status == "finished":
        return "none"
    return job.status


def _row_style(job: Job, place: int | None) -> str:
    """Return the style of a job's row in the table: green for the best job, and red for a job with an error."""
    if place == 1:
        return "bold green"
    if job.error:
        return "red"
    return ""
