"""Lets a command that takes a run's arguments take a sweep's too, as `plan`, `preview` and `download` do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from recipes.cli.arguments import Job, jobs_of_sweep, open_command
from recipes.cli.sweep import describe_settings
from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.run import Recipe
from recipes.terminal.console import console, plain, show_error

Report = dict[str, Any]


def for_each_job(
    recipe: Recipe,
    arguments: Sequence[str],
    work: Callable[[Config], Report],
    work_in_sweep: Callable[[Config], Report] | None = None,
) -> Report:
    """Do a command's work for the run that the arguments describe, or for each job of their sweep. Return the report.

    A sweep's report has `jobs`, each with its `settings`, and with its `error` or else with what the work returned. A
    mistake in one job does not stop the others. Each job's output gets a heading, unless the command has a
    `work_in_sweep`, which prints nothing.
    """
    with open_command(recipe, arguments) as (command, reader):
        if not command.is_sweep:
            return work(reader.read_without_running(command, command.for_hydra()))

        reports = []
        for number, job in enumerate(jobs_of_sweep(command, reader), start=1):
            if work_in_sweep:
                reports.append(_report_on(job, work_in_sweep))
                continue
            console.rule(plain(f"job {number}: {describe_settings(job.settings)}"))
            report = _report_on(job, work)
            if report["error"]:
                show_error(report["error"])
            reports.append(report)
    return {"ok": not any(report["error"] for report in reports), "jobs": reports}


def _report_on(job: Job, work: Callable[[Config], Report]) -> Report:
    """Do the work for one job. Return the job's settings with the work's report, or with the user's mistake."""
    try:
        return {"settings": job.settings, "error": None, **work(job.config())}
    except UserError as error:
        return {"settings": job.settings, "error": str(error)}
