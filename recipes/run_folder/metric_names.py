"""The names under which figures are logged, and which of them are a plugin's."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

LOSS_TERM = "loss/"
# Their names in the summary.
SCORES = {"eval_loss": "loss", "eval_rewards/accuracies": "reward_accuracy", "eval_rewards/margins": "reward_margin"}
SCORES |= {"eval_mean_token_accuracy": "token_accuracy"}
_OF_THE_LIBRARIES = re.compile(
    r"eval_(loss|aux_loss|entropy|num_tokens|mean_token_accuracy|(logits|logps|rewards)/(chosen|rejected)"
    r"|rewards/(accuracies|margins)|runtime|\w+_per_second|model_preparation_time|mem_[cg]pu_\w+_delta)"
)


def is_plugins_score(name: str) -> bool:
    return name.startswith("eval_") and not _OF_THE_LIBRARIES.fullmatch(name)


def scores_at(log: Iterable[Mapping[str, Any]], step: int) -> dict[str, float] | None:
    """The held-out scores that were logged at a step, under their names in the summary."""
    logged = {name: value for entry in log if entry["step"] == step for name, value in entry.items()}
    if "eval_loss" not in logged:
        return None
    scores = {ours: logged[theirs] for theirs, ours in SCORES.items() if theirs in logged}
    of_plugins = {name.removeprefix("eval_"): value for name, value in logged.items() if is_plugins_score(name)}
    return scores | {name: value for name, value in of_plugins.items() if name not in scores}
