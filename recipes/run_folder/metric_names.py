"""The names under which figures are logged, and which of them are a plugin's."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

LOSS_TERM = "loss/"  # the prefix of each term of the loss that is logged on its own
# TRL's names for held-out scores, with the names that they have in the summary.
SCORES = {
    "eval_loss": "loss",
    "eval_rewards/accuracies": "reward_accuracy",
    "eval_rewards/margins": "reward_margin",
    "eval_mean_token_accuracy": "token_accuracy",
}
_LOGGED_BY_LIBRARIES = re.compile(
    r"eval_(loss|aux_loss|entropy|num_tokens|mean_token_accuracy|(logits|logps|rewards)/(chosen|rejected)"
    r"|rewards/(accuracies|margins)|runtime|\w+_per_second|model_preparation_time|mem_[cg]pu_\w+_delta)"
)


def is_plugins_score(name: str) -> bool:
    """Return whether a logged figure is a held-out score that neither TRL nor transformers logs."""
    return name.startswith("eval_") and not _LOGGED_BY_LIBRARIES.fullmatch(name)


def scores_at(log: Iterable[Mapping[str, Any]], step: int) -> dict[str, float] | None:
    """Return the held-out scores that were logged at a step, under their names in the summary, or None if none were."""
    logged: dict[str, Any] = {}
    for entry in log:
        if entry["step"] == step:
            logged.update(entry)
    if "eval_loss" not in logged:
        return None

    scores = {ours: logged[theirs] for theirs, ours in SCORES.items() if theirs in logged}
    for name, value in logged.items():
        if is_plugins_score(name):
            scores.setdefault(name.removeprefix("eval_"), value)
    return scores
