"""How a sweep ends: a table of its jobs, and its report."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from rich.table import Table

from recipes.cli.sweep import JobOutcome
from recipes.report.ranking import Ranking, rank_outcomes
from recipes.report.writing import only_warning, write_report
from recipes.run_folder.folder import REPORT, is_sweep_folder
from recipes.terminal.console import console, plain, say, warn

_MOST_COLUMNS = 3  # of settings; more would be folded into slivers


def close_sweep(folder: Path, outcomes: Sequence[JobOutcome]) -> None:
    show_ranking(rank_outcomes(outcomes))
    if is_sweep_folder(folder):
        with only_warning(folder / REPORT):
            write_report(folder)
            say(f"The sweep's report is {folder / REPORT}")


def show_ranking(ranking: Ranking) -> None:
    in_columns = 0 < len(ranking.keys) <= _MOST_COLUMNS
    table = Table(box=None, header_style="bold")
    table.add_column("#", justify="right", no_wrap=True)
    for key in ranking.keys if in_columns else ["job"]:
        table.add_column(plain(key), overflow="fold")
    table.add_column(ranking.metric_label, justify="right", no_wrap=True)
    for job in ranking.jobs:
        place, has_finished = ranking.place(job), job.status == "finished"
        settings = [job.setting(key) or "" for key in ranking.keys] if in_columns else [ranking.label(job)]
        cells = (place or "", *settings, ranking.shown_score(job) or ("none" if has_finished else job.status))
        table.add_row(*map(plain, cells), style="bold green" if place == 1 else "red" if job.error else "")
    console.print(table)
    for warning in ranking.warnings:
        warn(warning)
    best = [job.run for job in ranking.jobs if job.run and ranking.place(job) == 1]
    if best:
        say(f"{'One of the best' if best[1:] else 'The best'} is in {best[0].folder}")
