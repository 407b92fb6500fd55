"""A run that ended far worse than it began. Its weights are not shipped or built on without `force=true`."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from recipes.core.errors import UserError
from recipes.core.run import Summary
from recipes.run_folder.folder import read_summary


def failure_of(summary: Summary | None) -> str | None:
    """The verdict's words, if the run failed."""
    verdict = (summary or {}).get("verdict") or {}
    return verdict["text"] if verdict.get("failed") else None


def summary_if_failed(folder: Path) -> Summary | None:
    """The summary of the run in this folder, if that failed: at its end, or at a step that was not finite."""
    with suppress(OSError, ValueError, AttributeError):  # a summary that is damaged tells of no failure
        summary = read_summary(folder)
        if failure_of(summary):
            return summary
    return None


def refuse_if_failed(folder: Path, used: str) -> None:
    """`used` says what the command would do with the model, as in "exported"."""
    summary = summary_if_failed(folder)
    if summary is None:
        return
    way_on = "Add force=true to use its weights anyway"
    if summary["model_step"] not in (None, summary["steps"]):
        way_on = f"Its model/ has the weights of step {summary['model_step']:,}. Add force=true to use them"
    raise UserError(
        f"the run in {folder} failed, so it is not {used}. {failure_of(summary)}\n"
        f"{way_on}, or train again:\n{summary['verdict']['next']}"
    )
