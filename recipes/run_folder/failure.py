"""Runs that ended far worse than they began. Their weights are not shipped or built on without `force=true`."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from recipes.core.errors import UserError
from recipes.run_folder.folder import read_summary
from recipes.run_folder.schema import Summary


def failure_in(folder: Path) -> str | None:
    """Return the verdict's words if the run in this folder failed, and otherwise None."""
    summary = _summary_if_failed(folder)
    if summary is None:
        return None
    return summary.failure


def failure_note(folder: Path) -> str | None:
    """Return a note for a user who goes on with the run in this folder, if that run failed."""
    summary = _summary_if_failed(folder)
    if summary is None:
        return None
    return f"this run failed. {_explain_failure(summary)}"


def refuse_if_failed(folder: Path, used: str) -> None:
    """Raise `UserError` if the run in this folder failed. `used` is what the command would do, as in "exported"."""
    summary = _summary_if_failed(folder)
    if summary is None or summary.verdict is None:
        return
    raise UserError(
        f"the run in {folder} failed, so it is not {used}. {_explain_failure(summary)}\n"
        f"Add force=true to use its weights anyway, or train again:\n{summary.verdict.next}"
    )


def _summary_if_failed(folder: Path) -> Summary | None:
    """Return the summary of the run in this folder if the run failed: at its end, or at a step that was not finite."""
    with suppress(OSError, ValueError, TypeError, AttributeError):  # a summary that is damaged tells of no failure
        summary = read_summary(folder)
        if summary and summary.failure:
            return summary
    return None


def _explain_failure(summary: Summary) -> str:
    """Return the verdict, which judges the last step, and name the step of the weights in model/ if that is another."""
    if summary.model_step in (None, summary.steps):
        return str(summary.failure)
    return f"{summary.failure} Its model/ has the weights of step {summary.model_step:,}, not the last."
