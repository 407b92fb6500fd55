"""Rewards the replies that were sampled for a step, and makes training rows of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recipes.core.errors import UserError
from recipes.core.rows import Row
from recipes.core.run import Run
from recipes.distributed.group import from_all_ranks
from recipes.methods.rewards.calling import Attempt, attempt_of, reward_values
from recipes.methods.rewards.functions import NAME_THE_REWARDS, Reward, find_rewards
from recipes.methods.rewards.sample_log import SampleLog
from recipes.methods.sampling.sampler import METRICS, Samples, answered
from recipes.terminal.console import warn
from recipes.training.steps import MASKED, NUMBER


def weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sum over the last dimension, leaving out NaN. It is NaN where all values are."""
    return (values * weights).nansum(-1).masked_fill(values.isnan().all(-1), torch.nan)


@dataclass(frozen=True)
class RewardedGroups:
    """For each prompt, its group of replies with their rewards. NaN stands for a reward that does not apply."""

    attempts: list[list[Attempt]]
    names: Sequence[str]  # of the rewards
    values: Tensor  # by prompt, reply and reward
    weights: Tensor  # by reward
    is_cut: Tensor  # by prompt and reply: whether the reply reached the limit of tokens without ending
    is_masked: Tensor  # by prompt and reply: whether it is cut and, by `train.mask_truncated_completions`, has no loss
    are_held_out: bool

    @property
    def totals(self) -> Tensor:
        """Each reply's weighted sum of its rewards, by prompt and reply."""
        return weighted_sum(self.values, self.weights)

    @property
    def sequences(self) -> list[Row]:
        """Each prompt with each of its whole replies, in one list, as a `Scorer` takes them."""
        return [answered(attempt.row, attempt.ids) for attempts in self.attempts for attempt in attempts]

    def rows(self, advantages: Tensor, **columns: Tensor) -> list[list[Row]]:
        """Return a row for each reply, grouped by prompt, with its `advantage` and the metrics to log of it.

        Each of `columns` has a number for each prompt and reply too, which that reply's row gets under its name.
        """
        columns["advantage"] = advantages
        totals = self.totals
        has_any_reward = not totals.isnan().all()
        groups: list[list[Row]] = []
        for prompt, attempts in enumerate(self.attempts):
            groups.append([])
            for reply, attempt in enumerate(attempts):
                metrics = self._metrics(prompt, reply, totals[prompt, reply].item())
                if not self.are_held_out:
                    metrics["frac_reward_zero_std"] = float(advantages[prompt].max() == advantages[prompt].min())
                elif "reward" in metrics or not has_any_reward:
                    # The held-out loss is the negated reward. A reply without one is left out, unless all are.
                    metrics["loss"] = -metrics.get("reward", 0.0)

                if self.is_masked[prompt, reply]:  # it needs no computing, so one token stands for it
                    row = {**answered(attempt.row, attempt.ids[:1]), MASKED: True}
                else:
                    row = dict(answered(attempt.row, attempt.ids))
                row |= {name: values[prompt, reply].item() for name, values in columns.items()}
                groups[-1].append({**row, METRICS: metrics})
        return groups

    def _metrics(self, prompt: int, reply: int, total: float) -> dict[str, float]:
        """Return one reply's rewards, its length and whether it was cut, under the names that TRL logs their means."""
        metrics = {}
        for name, value in zip(self.names, self.values[prompt, reply].tolist(), strict=True):
            metrics[f"rewards/{name}/mean"] = value
        metrics["reward"] = total
        metrics["completions/mean_length"] = float(len(self.attempts[prompt][reply].ids))
        metrics["completions/clipped_ratio"] = float(self.is_cut[prompt, reply])
        return {name: value for name, value in metrics.items() if not math.isnan(value)}


class Rewarder:
    """Gives sampled replies the run's `rewards`, and shows some of them. `args` is the config of TRL's trainer."""

    def __init__(self, run: Run, args: Any) -> None:
        if not run.config.rewards:  # every advantage would be 0, and the run would end as if it had learnt
            raise UserError(NAME_THE_REWARDS)
        self._run = run
        self._args = args
        self._rewards = find_rewards(run.config.rewards)
        self._weights = torch.tensor(args.reward_weights or [1.0] * len(self._rewards), dtype=torch.float32)
        self._sample_log = SampleLog(run.folder)

    @property
    def functions(self) -> list[Any]:
        """The reward functions, which the constructor of TRL's trainer asks for as `reward_funcs`."""
        return [reward.function for reward in self._rewards]

    def reward(self, samples: Samples, trainer_state: Any) -> RewardedGroups:
        """Reward every reply. All ranks call this together, each takes some of the prompts, and all get all."""
        attempts = self._attempts(samples)
        is_cut = torch.tensor([[ids[-1] not in samples.stops for ids in group] for group in samples.replies])
        groups = RewardedGroups(
            attempts=attempts,
            names=[reward.name for reward in self._rewards],
            values=self._values(attempts, trainer_state),
            weights=self._weights,
            is_cut=is_cut,
            is_masked=is_cut & self._args.mask_truncated_completions,
            are_held_out=samples.step is None,
        )
        if samples.step is not None and self._args.should_save:
            self._sample_log.note(samples.step + 1, trainer_state.max_steps, attempts, groups.totals.tolist())
        if samples.step == 0:  # before the first step changes anything
            _warn_of_no_signal(groups, self._args.max_completion_length)
            _warn_of_hidden_tokens(attempts, self._rewards)
        return groups

    def _attempts(self, samples: Samples) -> list[list[Attempt]]:
        """Decode each reply, and name the place in the user's file that its row came from."""
        data = self._run.data
        assert data.origins
        origins = data.origins.held_out if samples.step is None else data.origins.train
        groups = []
        for row, replies in zip(samples.rows, samples.replies, strict=True):
            origin = origins[min(row[NUMBER], len(origins) - 1)]["origin"]
            groups.append([attempt_of(row, origin, ids, data.tokenizer, samples.stops) for ids in replies])
        return groups

    def _values(self, groups: list[list[Attempt]], trainer_state: Any) -> Tensor:
        """Return the rewards by prompt, reply and function. This rank computes those of every n-th prompt."""
        ranks = self._args.world_size
        own_attempts = [attempt for group in groups[self._args.process_index :: ranks] for attempt in group]
        own_values = [reward_values(reward, own_attempts, trainer_state) for reward in self._rewards]

        values = torch.empty(len(groups), len(groups[0]), len(self._rewards))
        for rank, by_function in enumerate(from_all_ranks(own_values)):
            values[rank::ranks] = torch.tensor(by_function).T.reshape(values[rank::ranks].shape)
        return values


def _warn_of_no_signal(groups: RewardedGroups, most_tokens: int) -> None:
    """Warn if the first step's replies teach nothing: all are cut off, or a reward does not tell any group's apart."""
    if groups.is_masked.all():
        warn(
            f"none of the first {groups.is_masked.numel()} replies ended within {most_tokens} tokens, "
            "and a reply that is cut off teaches nothing. Raise train.max_completion_length, or learn from such "
            "replies too with train.mask_truncated_completions=false."
        )
    for name, values in zip(groups.names, groups.values.unbind(2), strict=True):
        prompts, replies = values.shape
        if values.isnan().all():
            warn(f"the reward {name} applies to none of the first {prompts} rows. Check them.")
        elif (values.nan_to_num() == values[:, :1].nan_to_num()).all():
            warn(
                f"the reward {name} scores alike all {replies} replies to each of the first "
                f"{prompts} prompts, at {values.nanmean():.3g} on average. It teaches nothing yet. Check it, "
                "begin from an SFT run that sometimes earns it, or raise train.temperature."
            )


def _warn_of_hidden_tokens(groups: list[list[Attempt]], rewards: Sequence[Reward]) -> None:
    """Warn if replies have control tokens, which a user's own reward function does not get to see."""
    changed = sum(attempt.text != attempt.without_controls for group in groups for attempt in group)
    if changed and any(reward.as_written for reward in rewards):
        warn(
            f"{changed} of the first replies have control tokens. As in TRL, those are taken out of the "
            "completions that your rewards get. completions_without_thought and completion_ids keep them."
        )
