"""Finds in a run's log what kept it from learning by its rewards, and the settings that would help."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from recipes.compat.library_fields import field_defaults
from recipes.core.config import reward_file
from recipes.core.figures import Obstacle
from recipes.core.run import Run
from recipes.run_folder.folder import SAMPLES

_MOST = 0.5
_NEARLY_ALL = 0.9

Log = Sequence[Mapping[str, Any]]


def find_obstacle(run: Run, log: Log) -> Obstacle | None:
    """Return the obstacle if most replies in training were cut or most groups had no signal, and otherwise None.

    Cutting comes first, since replies that stop before their answer also tend to score alike.
    """
    cut_share = _mean_of(log, "completions/clipped_ratio")
    no_signal_share = _mean_of(log, "frac_reward_zero_std")
    if cut_share > _MOST:
        return _cut_replies(run, cut_share, no_signal_share)
    if no_signal_share > _MOST:
        return _no_signal(run, no_signal_share, _mean_of(log, "reward"))
    return None


def _cut_replies(run: Run, share: float, no_signal_share: float) -> Obstacle:
    """Return the obstacle of a run in which this share of the replies reached the limit of tokens without ending."""
    settings = _settings_of(run)
    limit = settings["max_completion_length"]
    are_masked = settings.get("mask_truncated_completions")

    cause = f"In training, {share:.0%} of the replies were cut at {limit:,} tokens"
    if are_masked:
        cause += ", and a cut reply teaches nothing."
    else:
        cause += ", so the rewards judged unfinished replies."
    if no_signal_share > _MOST:
        cause += f" {no_signal_share:.0%} of the groups had no signal."

    longer_limit = _longer_limit(run, limit, share)
    if longer_limit > limit:
        return Obstacle(cause, overrides=(f"train.max_completion_length={longer_limit}",))
    advice = "the model has no positions for longer replies. Begin from an SFT run that has learnt to end them"
    if are_masked:
        return Obstacle(cause, overrides=("train.mask_truncated_completions=false",), advice=advice)
    return Obstacle(cause, advice=advice)


def _longer_limit(run: Run, limit: int, cut_share: float) -> int:
    """Return twice the limit, or four times if nearly all replies were cut, as far as the model has positions."""
    longer = 2 * limit
    if cut_share >= _NEARLY_ALL:
        longer = 4 * limit
    if run.model.max_positions:
        return min(longer, run.model.max_positions - min(run.data.lengths))
    return longer


def _no_signal(run: Run, share: float, mean_reward: float) -> Obstacle:
    """Return the obstacle of a run in which this share of the groups had the same reward for every reply."""
    cause = f"In training, {share:.0%} of the groups had no signal: all replies to a prompt scored alike"
    highest = _highest_reward(run)
    if highest and mean_reward >= _NEARLY_ALL * highest:
        cause += f", as the model already earns {mean_reward:.3g} of at most {highest:g}."
        return Obstacle(cause, advice="these prompts have little left to teach. Give harder ones, or a stricter reward")

    settings = _settings_of(run)
    overrides = []
    if settings.get("num_generations"):
        overrides.append(f"train.num_generations={2 * settings['num_generations']}")
    if settings.get("temperature", 1) < 1:
        overrides.append("train.temperature=1.0")
    advice = (
        "more replies to a prompt are more likely to differ. If none ever earns the reward, check it against "
        f"{run.folder / SAMPLES}, or begin from an SFT run that sometimes earns it"
    )
    return Obstacle(f"{cause}. The mean reward was {mean_reward:.3g}.", tuple(overrides), advice)


def _highest_reward(run: Run) -> float | None:
    """Return the most that a reply can earn, which is known if all rewards are built in: each is from 0 to 1."""
    rewards = run.config.rewards
    if any(reward_file(reward) for reward in rewards):
        return None
    weights = run.config.trainer_settings.get("reward_weights") or [1] * len(rewards)
    return sum(weight for weight in weights if weight > 0)


def _settings_of(run: Run) -> dict[str, Any]:
    """Return the `train.*` settings, with its config class's defaults for those that a user's recipe leaves out."""
    return field_defaults(run.recipe.config_class) | run.config.trainer_settings


def _mean_of(log: Log, name: str) -> float:
    """Return the mean of a figure over the training steps that logged it, or 0 if none did."""
    values = [entry[name] for entry in log if entry.get(name) is not None]
    return statistics.fmean(values or [0])
