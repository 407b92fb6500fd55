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


def failure_note(folder: Path) -> str | None:
    """What to tell a user who goes on with the run in this folder, if that failed."""
    summary = summary_if_failed(folder)
    if summary is None:
        return None
    return f"this run failed. {_explained(summary)}"


def refuse_if_failed(folder: Path, used: str) -> None:
    """`used` says what the command would do with the model, as in "exported"."""
    summary = summary_if_failed(folder)
    if summary is None:
        return
    raise UserError(
        f"the run in {folder} failed, so it is not {used}. {_explained(summary)}\n"
        f"Add force=true to use its weights anyway, or train again:\n{summary['verdict']['next']}"
    )


def _explained(summary: Summary) -> str:
    """The verdict, which judges the last step, and the step of the weights in model/ if that is another."""
    text, step = summary["verdict"]["text"], summary["model_step"]
    if step in (None, summary["steps"]):
        return text
    return f"{text} Its model/ has the weights of step {step:,}, not the last."
