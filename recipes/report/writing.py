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
    """Return the run that a folder holds, or the ranked jobs if it is the folder of a sweep."""
    if is_run_folder(folder):
        return read_run(folder)
    return rank_folder(folder)


def write_report(folder: Path, contents: ReportedRun | Ranking | None = None) -> list[str]:
    """Write report.html in the folder of a run or a sweep, and return the page's warnings.

    A caller that already has the result of `read_folder` passes it as `contents`. The page quotes each run's config,
    data and evaluations, so only those who may read all of these files may read the page.
    """
    if contents is None:
        contents = read_folder(folder)

    if isinstance(contents, ReportedRun):
        page = run_page(contents)
        run_folders = [folder]
    else:
        page = sweep_page(folder, contents)
        run_folders = [job.run.folder for job in contents.jobs if job.run]

    with restoring_umask():
        for run_folder in run_folders:
            evaluations = (run_folder / EVALUATIONS).glob("*.json")
            keep_as_private_as([run_folder / CONFIG, run_folder / AUDIT, *evaluations])
        write_whole(folder / REPORT, page.html)
    return page.warnings


@contextmanager
def warning_on_failure(file: Path) -> Iterator[None]:
    """Turn any error in this block into a warning that `file` could not be written.

    Trouble with a report must neither fail a run nor take the place of the run's own error.
    """
    try:
        yield
    except Exception as error:
        cause = getattr(error, "strerror", None)
        if not cause:
            cause = f"{type(error).__name__}: {first_line(error)}"
        with suppress(OSError):  # the warning may be going to the same full disk
            warn(f"{file} could not be written ({cause}). Nothing else is affected.")
