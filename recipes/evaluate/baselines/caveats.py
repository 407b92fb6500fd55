"""What the user must know to weigh a comparison: that its rows flatter the run, or that few replies changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recipes.data.for_scoring import ScoredRows
from recipes.data.holdout import among
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.prompts import read_prompts
from recipes.run_folder.schema import Worth

CHOSEN_BY_THESE_ROWS = "the held-out rows chose these weights, so a figure on those rows flatters the tuned model"
_CHOSEN_IN_A_SWEEP = "if the held-out rows chose this run among its sweep's, a figure on those rows flatters it"
CORRECTED_TOO = (
    "the rows were corrected before any were held out, so the held-out rows may be easier than new ones. "
    "Score rows from another file"
)
NOT_HELD_TO_LABELS = (
    "a reply that is no label counts as wrong here. evaluate and predict take the likeliest label, "
    "so their accuracy can be higher"
)


def notes_on_choice(run: FinishedRun, data: ScoredRows, checkpoint: str) -> list[str]:
    """Return a note if any of these rows helped to choose the weights. `checkpoint` is the command's option."""
    prompts = read_prompts(run.folder)
    if prompts is None or data.prompts is None or not among(data.prompts, prompts.held_out).any():
        return []
    is_chosen_model = run.step is None and run.summary.model_chosen_by is not None
    is_best_checkpoint = checkpoint.lower() == "best" and run.step is not None
    if is_chosen_model or is_best_checkpoint:
        return [CHOSEN_BY_THESE_ROWS]
    if run.record.run.swept and not run.record.run.ends_a_search:
        return [_CHOSEN_IN_A_SWEEP]
    return []


def with_unchanged_replies(worth: Worth, changes: Mapping[str, Any] | None) -> Worth:
    """Return the outcome with a further sentence if most free replies are the base model's, word for word."""
    if changes is None:
        return worth
    unchanged = changes["replies"] - changes["changed"]
    if 2 * unchanged <= changes["replies"]:
        return worth
    opening = "But" if worth.verdict == "better" else "And"
    text = f"{worth.text} {opening} {unchanged:,} of {changes['replies']:,} replies are the same as before tuning."
    return worth.model_copy(update={"text": text})
