"""Reads the folder of a run or a sweep, and writes its page there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from recipes.core.errors import first_line
from recipes.report.pages import run_page, sweep_page
from recipes.report.ranking import Ranking, rank_folder
from recipes.report.records import ReportedRun, read_run
from recipes.run_folder.durable import write_whole
from recipes.run_folder.folder import AUDIT, CONFIG, EVALUATIONS, REPORT, is_run_folder
from recipes.system.permissions import keep_as_private_as, restoring_umask
from recipes.terminal.console import warn


def read_folder(folder: Path) -> ReportedRun | Ranking:
    return read_run(folder) if is_run_folder(folder) else rank_folder(folder)


def write_report(folder: Path, read: ReportedRun | Ranking | None = None) -> list[str]:
    """Of a run or a sweep, which the caller may have read already. Returns the page's warnings."""
    read = read or read_folder(folder)
    page = run_page(read) if isinstance(read, ReportedRun) else sweep_page(folder, read)
    runs = [folder] if isinstance(read, ReportedRun) else [job.run.folder for job in read.jobs if job.run]
    with restoring_umask():
        for run in runs:
            keep_as_private_as([run / CONFIG, run / AUDIT, *(run / EVALUATIONS).glob("*.json")])
        write_whole(folder / REPORT, page.html)
    return page.warnings


@contextmanager
def only_warning(file: Path) -> Iterator[None]:
    """No trouble with a report is worth a run, or may take the place of a run's own error."""
    try:
        yield
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {first_line(error)}"
        with suppress(OSError):  # the output may go to the same full disk
            warn(f"{file} could not be written ({cause}). Nothing else is affected.")
