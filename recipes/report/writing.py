"""Reads a folder that is a run's or has runs below it, and writes its page there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from recipes.core.errors import UserError, first_line
from recipes.report.comparison import Comparison, compare_folder
from recipes.report.pages import run_page
from recipes.report.ranking import Ranking, rank_folder
from recipes.report.ranking_pages import comparison_page, sweep_page
from recipes.report.records import ReportedRun, read_run
from recipes.report.suspects import SUSPECTS
from recipes.run_folder.durable import write_whole
from recipes.run_folder.folder import AUDIT, CONFIG, EVALUATIONS, REPORT, is_run_folder, is_sweep_folder
from recipes.system.permissions import keep_as_private_as, restoring_umask
from recipes.terminal.console import warn

Contents = ReportedRun | Ranking | Comparison
_OUR_TITLE = " · Tunewright</title>".encode()  # every page of ours has this near its start
_HEAD_BYTES = 8192


def read_folder(folder: Path, objective: str = "") -> Contents:
    """Return the run that a folder holds, the ranked jobs of a sweep, or else a comparison of the runs below it.

    `objective` is the value of `objective=`, if one was given.
    """
    if is_run_folder(folder):
        return read_run(folder)
    if is_sweep_folder(folder):
        return rank_folder(folder, objective)
    return compare_folder(folder, objective)


def write_report(folder: Path, contents: Contents | None = None) -> list[str]:
    """Write report.html in a folder that is a run's or has runs below it, and return the page's warnings.

    A caller that already has the result of `read_folder` passes it as `contents`. The page quotes each run's config,
    data and evaluations, so only those who may read all of these files may read the page.
    """
    if contents is None:
        contents = read_folder(folder)

    if isinstance(contents, ReportedRun):
        page = run_page(contents)
        run_folders = [folder]
    else:
        _refuse_foreign_file(folder / REPORT)
        page = sweep_page(folder, contents) if isinstance(contents, Ranking) else comparison_page(folder, contents)
        run_folders = [job.run.folder for job in contents.jobs if job.run]

    with restoring_umask():
        for run_folder in run_folders:
            keep_as_private_as([run_folder / CONFIG, run_folder / AUDIT, run_folder / SUSPECTS])
            with suppress(PermissionError):  # the page quotes nothing of a folder that cannot be read
                keep_as_private_as((run_folder / EVALUATIONS).glob("*.json"))
        write_whole(folder / REPORT, page.html)
    return page.warnings


def _refuse_foreign_file(file: Path) -> None:
    """Raise `UserError` if a file is there that is no report of ours. Any folder of the user's may hold runs."""
    if not file.is_file():
        return
    with file.open("rb") as opened:
        head = opened.read(_HEAD_BYTES)
    if _OUR_TITLE not in head:
        raise UserError(f"{file} was not written by Tunewright, so it is left as it is. Rename it to get a report.")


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
