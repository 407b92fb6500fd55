"""How much better than the others of its group each reply is, by TRL's rules. NaN is a reward that does not apply."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from recipes.methods.rewards.rewarder import weighted_sum

_EPSILON = 1e-4  # added to a standard deviation before dividing by it
_GROUP = 1  # the dimension of the replies to one prompt
_STEP = (0, 1)  # the dimensions of all prompts and their replies


def advantages_of(rewards: Tensor, weights: Tensor, args: Any) -> Tensor:
    """Return each reply's advantage by prompt and reply, from the rewards by prompt, reply and function."""
    if args.multi_objective_aggregation == "normalize_then_sum":
        totals = weighted_sum(_standardized(rewards, _GROUP), weights).nan_to_num()
        totals = totals.masked_fill(rewards.isnan().all(2), torch.nan)
        return _standardized(totals, _STEP).nan_to_num()

    totals = weighted_sum(rewards, weights)
    advantages = _centred(totals, _GROUP)
    if args.scale_rewards == "group":
        advantages = advantages / (_standard_deviation(totals, _GROUP) + _EPSILON)
    elif args.scale_rewards != "none":
        advantages = advantages / (_standard_deviation(totals, _STEP) + _EPSILON)
    return advantages.nan_to_num()


def without_gain_from_cutting(rewards: Tensor, is_cut: Tensor) -> Tensor:
    """Lower each cut reply's rewards to those of its group's worst whole reply, where they are above that.

    A cut reply gets no loss, but it counts in its group's mean. A reward that it earned by chance would make the whole
    replies look poor, and so teach the model not to finish.
    """
    of_whole = rewards.masked_fill(is_cut[..., None] | rewards.isnan(), torch.inf)
    return torch.where(is_cut[..., None], rewards.minimum(of_whole.amin(_GROUP, keepdim=True)), rewards)


def _standardized(values: Tensor, over: int | tuple[int, ...]) -> Tensor:
    """Return the values minus their mean, divided by their standard deviation, both over these dimensions."""
    return _centred(values, over) / (_standard_deviation(values, over) + _EPSILON)


def _centred(values: Tensor, over: int | tuple[int, ...]) -> Tensor:
    """Return the values minus their mean over these dimensions, leaving NaN out of the mean."""
    return values - values.nanmean(over, keepdim=True)


def _standard_deviation(values: Tensor, over: int | tuple[int, ...]) -> Tensor:
    """Return the sample standard deviation over these dimensions, leaving NaN out."""
    count = (~values.isnan()).sum(over, keepdim=True)
    return (_centred(values, over).square().nansum(over, keepdim=True) / (count - 1)).sqrt()
