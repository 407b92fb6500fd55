"""TRL's GRPO trainer, with groups that are sampled and rewarded for a whole step, whatever the ranks."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from trl.trainer.utils import add_fused_lm_head

from recipes.compat.unpaired import GivenSamplesGRPOTrainer
from recipes.config.rewards import find_rewards
from recipes.core.rows import Row
from recipes.core.run import NO_LOSS, Run
from recipes.data.row_kinds import PROMPTS
from recipes.distributed.group import from_all_ranks
from recipes.terminal.console import warn
from recipes.training.advantages import advantages_of, totals_of, without_gain_from_cutting
from recipes.training.rewarding import Attempt, attempt_of, rewards_of
from recipes.training.sample_log import SampleLog
from recipes.training.sampling import answered, as_trl_samples
from recipes.training.sampling_trainer import SamplingTrainer
from recipes.training.scoring import Scorer
from recipes.training.steps import MASKED, NUMBER, Step
from recipes.training.weighted_means import WeightedMeans

_UNLIKELY = -30.0  # as the reference's score of a token without loss, it cannot overflow the KL's exp
_BY_ROW = ("grpo", "sapo", "dr_grpo", "luspo")  # the other losses are means over tokens


class StepGRPOTrainer(SamplingTrainer, GivenSamplesGRPOTrainer):
    """A policy's loss says nothing of it, so the held-out loss is the mean reward with its sign turned."""

    may_have_no_gradient = True
    beta: float

    def __init__(self, run: Run, model: torch.nn.Module, reference: torch.nn.Module | None, args: Any) -> None:
        self._rewards, beta = find_rewards(run.config.rewards), args.beta
        args.beta = 0.0 if reference else beta  # or TRL would load a copy of its own
        super().__init__(run, model, reward_funcs=[reward.function for reward in self._rewards], args=args)
        self.beta = args.beta = beta
        if reference:
            add_fused_lm_head(reference, temperature=args.temperature)
            self.leave_whole(reference)
            self.ref_model: Any = reference
        self.averages_over = "rows" if args.loss_type in _BY_ROW else "tokens"
        self.data_collator, self._scorer, self._samples = _collate, Scorer(self), SampleLog(self)

    def roll_out(self, rows: list[Row], *, trains: bool) -> list[list[Row]]:
        copies, step = (self.num_generations, self.state.global_step) if trains else (self.num_generations_eval, None)
        groups = self._attempts(rows, self.sampler.replies(rows, copies, step), trains=trains)
        rewards = self._rewarded(groups)
        is_masked = torch.tensor([[self._is_masked(attempt) for attempt in group] for group in groups])
        totals = totals_of(rewards, self.reward_weights)
        advantages = advantages_of(without_gain_from_cutting(rewards, is_masked), self.reward_weights, self.args)
        if trains:
            self._samples.note(groups, totals.tolist())
        if step == 0:
            self._warn_of_no_signal(rewards, is_masked)
            self._warn_of_hidden_tokens(groups)
        return [
            [
                {
                    **self._answered(attempt),
                    "advantage": advantages[at, copy].item(),
                    "figures": self._figures(
                        attempt, rewards[at, copy], totals[at, copy], advantages[at] if trains else None
                    ),
                }
                for copy, attempt in enumerate(group)
            ]
            for at, group in enumerate(groups)
        ]

    def complete_rows(self, rows: list[Row], *, trains: bool) -> list[Row]:
        rows = super().complete_rows(rows, trains=trains)
        if trains:
            self._means["train"].include(self._means_of(rows))
        if not (trains and self.beta):
            return rows
        return [
            {**row, "of_reference": scores} for row, scores in zip(rows, self._scorer.of_reference(rows), strict=True)
        ]

    def heaviest(self, rows: list[Row]) -> list[Row]:
        return list(map(self.sampler.longest, rows)) * self.num_generations

    def take_metrics(self, mode: str) -> dict[str, float]:
        """Replies are learnt from once, by the weights that sampled them, so nothing is ever clipped."""
        return {name: value for name, value in super().take_metrics(mode).items() if "clip_ratio" not in name}

    def _score_on(self, model: torch.nn.Module, step: Step) -> WeightedMeans:
        """A reply that got no reward is left out. Only where no held-out reply got one does each count for 0."""
        means = self._means_of(step["rows"])
        has_rewards = any("reward" in row["figures"] for group in self._held_out for row in group)
        for row in step["rows"] if self.data_rank == 0 else ():
            if "reward" in row["figures"] or not has_rewards:
                means.add({"loss": -row["figures"].get("reward", 0.0)}, {"loss": 1})
        return means

    def _means_of(self, rows: list[Row]) -> WeightedMeans:
        """Every rank has all the rows, so the first counts them."""
        means = WeightedMeans()
        for row in rows if self.data_rank == 0 else ():
            means.add(row["figures"], {"loss": 1})
        return means

    def _attempts(self, rows: list[Row], replies: list[list[list[int]]], *, trains: bool) -> list[list[Attempt]]:
        origins = self._run.data.origins
        assert origins
        places = origins.train if trains else origins.held_out
        read = functools.partial(attempt_of, tokenizer=self._run.data.tokenizer, stops=self.sampler.stops)
        return [
            [read(row, places[min(row[NUMBER], len(places) - 1)]["origin"], ids) for ids in group]
            for row, group in zip(rows, replies, strict=True)
        ]

    def _is_cut(self, attempt: Attempt) -> bool:
        return attempt.ids[-1] not in self.sampler.stops

    def _is_masked(self, attempt: Attempt) -> bool:
        return self.args.mask_truncated_completions and self._is_cut(attempt)

    def _answered(self, attempt: Attempt) -> Row:
        """The row to train on. A masked reply needs no computing, so one token stands for it."""
        if self._is_masked(attempt):
            return {**answered(attempt.row, attempt.ids[:1]), MASKED: True}
        return answered(attempt.row, attempt.ids)

    def _rewarded(self, groups: list[list[Attempt]]) -> torch.Tensor:
        """By prompt, reply and function. Each rank takes some of the prompts."""
        ranks, rank = self.args.world_size, self.args.process_index
        mine = rewards_of(
            self._rewards, [one for group in groups[rank::ranks] for one in group], trainer_state=self.state
        )
        rewards = torch.empty(len(groups), len(groups[0]), len(self._rewards))
        for other, values in enumerate(from_all_ranks(mine)):
            rewards[other::ranks] = torch.tensor(values).view_as(rewards[other::ranks])
        return rewards

    def _figures(self, attempt: Attempt, rewards: Any, total: Any, of_group: Any) -> dict[str, float]:
        """Under TRL's names."""
        figures = {
            f"rewards/{one.name}/mean": value for one, value in zip(self._rewards, rewards.tolist(), strict=True)
        }
        figures |= {"reward": total.item(), "completions/mean_length": len(attempt.ids)}
        figures["completions/clipped_ratio"] = self._is_cut(attempt)
        if of_group is not None:
            figures["frac_reward_zero_std"] = bool(of_group.max() == of_group.min())
        return {name: float(value) for name, value in figures.items() if not math.isnan(value)}

    def _warn_of_hidden_tokens(self, groups: list[list[Attempt]]) -> None:
        changed = sum(attempt.text != attempt.without_controls for group in groups for attempt in group)
        if changed and any(reward.as_written for reward in self._rewards):
            warn(
                f"{changed} of the first replies have control tokens. As in TRL, those are taken out of the "
                "completions that your rewards get. completions_without_thought and completion_ids keep them."
            )

    def _warn_of_no_signal(self, rewards: torch.Tensor, is_masked: torch.Tensor) -> None:
        """Before the first step changes anything."""
        if is_masked.all():
            warn(
                f"none of the first {is_masked.numel()} replies ended within {self.args.max_completion_length} tokens, "
                "and a reply that is cut off teaches nothing. Raise train.max_completion_length, or learn from such "
                "replies too with train.mask_truncated_completions=false."
            )
        for reward, values in zip(self._rewards, rewards.unbind(2), strict=True):
            if values.isnan().all():
                warn(f"the reward {reward.name} applies to none of the first {len(values)} rows. Check them.")
            elif (values.nan_to_num() == values[:, :1].nan_to_num()).all():
                warn(
                    f"the reward {reward.name} scores alike all {values.shape[1]} replies to each of the first "
                    f"{len(values)} prompts, at {values.nanmean():.3g} on average. It teaches nothing yet. Check it, "
                    "begin from an SFT run that sometimes earns it, or raise train.temperature."
                )


def _collate(rows: list[Row]) -> dict[str, Any]:
    batch = as_trl_samples(rows, PROMPTS)
    scores = [
        score
        for row in rows
        for score in row.get("of_reference", [_UNLIKELY] * sum(map(NO_LOSS.__ne__, row["labels"])))
    ]
    batch["ref_per_token_logps"] = torch.full(batch["tool_mask"].shape, _UNLIKELY).masked_scatter(
        batch["tool_mask"].bool(), torch.tensor(scores)
    )
    batch["tool_mask"][torch.tensor([bool(row.get(MASKED)) for row in rows])] = 0
    batch["num_items_in_batch"] = batch["tool_mask"].sum().float().clamp(min=1)
    return batch | {"advantages": torch.tensor([row.get("advantage", 0.0) for row in rows])}
