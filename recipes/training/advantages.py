"""How much better than the others of its group each reply is, by TRL's rules. NaN is a reward that does not apply."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_SMALL = 1e-4


def advantages_of(rewards: Tensor, weights: Tensor, args: Any) -> Tensor:
    """From rewards by prompt, reply and function."""
    if args.multi_objective_aggregation == "normalize_then_sum":
        totals = totals_of(_centred(rewards, 1) / (_spread(rewards, 1) + _SMALL), weights).nan_to_num()
        totals = totals.masked_fill(rewards.isnan().all(2), torch.nan)
        return (_centred(totals, (0, 1)) / (_spread(totals, (0, 1)) + _SMALL)).nan_to_num()
    totals = totals_of(rewards, weights)
    scale = (
        1 if args.scale_rewards == "none" else _spread(totals, 1 if args.scale_rewards == "group" else (0, 1)) + _SMALL
    )
    return (_centred(totals, 1) / scale).nan_to_num()


def without_gain_from_cutting(rewards: Tensor, is_cut: Tensor) -> Tensor:
    """Lower each cut reply's rewards to those of its group's worst whole reply, where they are above that.

    A cut reply gets no loss, but it counts in its group's mean. A reward that it earned by chance would make the whole
    replies look poor, and so teach the model not to finish.
    """
    of_whole = rewards.masked_fill(is_cut[..., None] | rewards.isnan(), torch.inf)
    return torch.where(is_cut[..., None], rewards.minimum(of_whole.amin(1, keepdim=True)), rewards)


def totals_of(rewards: Tensor, weights: Tensor) -> Tensor:
    return (rewards * weights).nansum(-1).masked_fill(rewards.isnan().all(-1), torch.nan)


def _centred(values: Tensor, over: int | tuple[int, ...]) -> Tensor:
    return values - values.nanmean(over, keepdim=True)


def _spread(values: Tensor, over: int | tuple[int, ...]) -> Tensor:
    count = (~values.isnan()).sum(over, keepdim=True)
    return (_centred(values, over).square().nansum(over, keepdim=True) / (count - 1)).sqrt()
