"""The rows of a ranking's table as text, which the terminal and the page both show."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from recipes.report.groups import describe, independent_keys
from recipes.report.jobs import Job
from recipes.report.ranking import Ranking, Standing
from recipes.run_folder.objective import Objective

_MAX_SETTING_COLUMNS = 3  # more columns would be too narrow to read
_MAX_SETTING_COLUMNS_OF_RUNS = 6  # that table is only on a page, which is wider than a terminal


@dataclass(frozen=True)
class Row:
    """The cells of one job or group."""

    standing: Standing
    settings: list[str]
    figures: list[str]  # the first is the score, or else the status


@dataclass(frozen=True)
class RankingTable:
    """The headings and rows of a table. The columns are the place, then the settings, and then the figures."""

    setting_headings: list[str]
    figure_headings: list[str]
    rows: list[Row]


def job_table(ranking: Ranking, keys: Sequence[str]) -> RankingTable:
    """Return the table of the jobs, with their values of these settings."""
    return _table(ranking, ranking.job_standings, keys, of_groups=False)


def run_table(ranking: Ranking) -> RankingTable:
    """Return the table of a set of runs in a comparison, with the settings that tell them apart."""
    alone = [standing.group for standing in ranking.job_standings]
    keys = independent_keys(alone, ranking.keys)
    table = _table(ranking, ranking.job_standings, keys, of_groups=False, max_columns=_MAX_SETTING_COLUMNS_OF_RUNS)
    if keys:
        return table
    return RankingTable([], table.figure_headings, [replace(row, settings=[]) for row in table.rows])


def group_table(ranking: Ranking, keys: Sequence[str]) -> RankingTable:
    """Return the table of the groups, with their values of these settings, their intervals and their seeds."""
    return _table(ranking, ranking.group_standings, keys, of_groups=True)


def _table(
    ranking: Ranking,
    standings: Sequence[Standing],
    keys: Sequence[str],
    *,
    of_groups: bool,
    max_columns: int = _MAX_SETTING_COLUMNS,
) -> RankingTable:
    """Return a table. If only a few settings differ, each gets a column. Otherwise they share one."""
    has_setting_columns = 0 < len(keys) <= max_columns
    shows_tie_break = any(standing.tie_break is not None for standing in standings)
    shows_remarks = any(remarks(standing.group.jobs, ranking.objective) for standing in standings)

    figure_headings = [ranking.objective.label]
    if shows_remarks:
        figure_headings.append("")
    if of_groups:
        figure_headings.extend(["95% interval", "seeds"])
    if shows_tie_break:
        figure_headings.append(f"ties: {ranking.tie_break.label}")

    rows = []
    for standing in standings:
        if has_setting_columns:
            settings = [standing.group.setting(key) or "" for key in keys]
        else:
            settings = [describe(standing.group, keys) or standing.job.name or "the only job"]

        figures = [score_or_status(ranking.objective, standing.score, standing.status)]
        if shows_remarks:
            figures.append(remarks(standing.group.jobs, ranking.objective))
        if of_groups:
            figures.append(" to ".join(ranking.objective.show(end) for end in standing.interval or ()))
            figures.append(_seed_count(ranking, standing))
        if shows_tie_break:
            figures.append("" if standing.tie_break is None else ranking.tie_break.objective.show(standing.tie_break))
        rows.append(Row(standing, settings, figures))

    if has_setting_columns:
        setting_headings = list(keys)
    elif of_groups:
        setting_headings = ["settings"]
    else:
        setting_headings = ["job"]
    return RankingTable(setting_headings, figure_headings, rows)


def score_or_status(objective: Objective, score: float | None, status: str) -> str:
    """Return a score as text. Without one, return "none" if the job finished, and otherwise its status."""
    if score is not None:
        return objective.show(score)
    if status == "finished":
        return "none"
    return status


def remarks(jobs: Sequence[Job], objective: Objective) -> str:
    """Return the words to put beside the score of a job, as in "near zero", or of a group, as in "2 damaged"."""
    scored = [job for job in jobs if job.score(objective) is not None]
    counts = {
        "near zero": sum(job.is_no_gain(objective) for job in scored),
        "damaged": sum(job.is_damaged for job in scored),
    }
    if len(jobs) == 1:
        return ", ".join(remark for remark, count in counts.items() if count)
    return ", ".join(f"{count} {remark}" for remark, count in counts.items() if count)


def _seed_count(ranking: Ranking, standing: Standing) -> str:
    """Return how many of a group's seeds have a score, as in "3", or "2 of 3" if a job has none."""
    scores = standing.group.scores(ranking.objective)
    lacking = [job for job in standing.group.jobs if job.score(ranking.objective) is None and job.seed not in scores]
    if lacking:
        return f"{len(scores)} of {len(scores) + len(lacking)}"
    return str(len(scores))
