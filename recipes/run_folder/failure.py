"""A run that finished, but far worse than it began. Its model is not shipped or built on without `force=true`."""

from __future__ import annotations

from pathlib import Path

from recipes.core.errors import UserError
from recipes.core.run import Summary


def failure_of(summary: Summary | None) -> str | None:
    """The verdict's words, if the run failed."""
    verdict = (summary or {}).get("verdict") or {}
    return verdict["text"] if verdict.get("failed") else None


def refuse_if_failed(folder: Path, summary: Summary | None, used: str) -> None:
    """`used` says what the command would do with the model, as in "exported"."""
    if not (summary and (failure := failure_of(summary))):
        return
    way_on = "Add force=true to take its model even so"
    if summary["model_step"] != summary["steps"]:
        way_on = f"Its model/ has the weights of step {summary['model_step']:,}. Add force=true to take them"
    raise UserError(
        f"the run in {folder} failed, so it is not {used}. {failure}\n"
        f"{way_on}, or train again:\n{summary['verdict']['next']}"
    )
