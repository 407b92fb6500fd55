"""TRL's GRPO trainer, with groups that are sampled and rewarded for a whole step, whatever the ranks."""

from __future__ import annotations

from typing import Any

import torch
from trl import GRPOTrainer

from recipes.core.rows import Row
from recipes.core.run import NO_LOSS, Run
from recipes.methods.grpo.advantages import advantages_of, without_gain_from_cutting
from recipes.methods.rewards.rewarder import Rewarder
from recipes.methods.sampling.trainer import SamplingTrainer, prompts_and_completions
from recipes.training.steps import MASKED

_UNLIKELY = -30.0  # as the reference's score of a token without loss, it cannot overflow the KL's exp
_MEANS_OVER_ROWS = ("grpo", "sapo", "dr_grpo", "luspo")  # the other losses are means over tokens


class StepGRPOTrainer(SamplingTrainer, GRPOTrainer):
    may_have_no_gradient = True  # when all replies of each group get the same reward

    def __init__(self, run: Run, model: torch.nn.Module, reference: torch.nn.Module | None, args: Any) -> None:
        self._rewarder = Rewarder(run, args)
        super().__init__(
            run, model, args=args, reference=reference, data_collator=_collate, reward_funcs=self._rewarder.functions
        )
        self.averages_over = "rows" if args.loss_type in _MEANS_OVER_ROWS else "tokens"

    def roll_out(self, rows: list[Row], *, trains: bool) -> list[list[Row]]:
        """Sample and reward a group of replies to each row, and return them with their advantages."""
        copies = self.num_generations if trains else self.num_generations_eval
        groups = self._rewarder.reward(self.sample(rows, copies, trains=trains), self.state)
        rewards = without_gain_from_cutting(groups.values, groups.is_masked)
        return groups.rows(advantages_of(rewards, groups.weights, self.args))

    def complete_rows(self, rows: list[Row], *, trains: bool) -> list[Row]:
        """Return the step's sampled rows, with the reference's log-probabilities if the loss has a KL term."""
        rows = super().complete_rows(rows, trains=trains)
        if not (trains and self.args.beta):
            return rows
        scores = self.reference.score(self.scorer, rows)
        return [{**row, "of_reference": score.log_probs.tolist()} for row, score in zip(rows, scores, strict=True)]

    def take_metrics(self, mode: str) -> dict[str, float]:
        """Leave out the clip ratios. Replies are learnt from once, by the weights that sampled them, so all are 0."""
        return {name: value for name, value in super().take_metrics(mode).items() if "clip_ratio" not in name}


def _collate(rows: list[Row]) -> dict[str, Any]:
    """Return a batch with each reply's advantage and the reference's scores, and no loss on masked replies."""
    batch = prompts_and_completions(rows)
    has_loss = batch["tool_mask"].bool()
    of_reference: list[float] = []
    for row in rows:
        reply_tokens = len(row["labels"]) - row["labels"].count(NO_LOSS)
        of_reference += row.get("of_reference", [_UNLIKELY] * reply_tokens)
    unscored = torch.full(has_loss.shape, _UNLIKELY)
    batch["ref_per_token_logps"] = unscored.masked_scatter(has_loss, torch.tensor(of_reference))

    is_masked = torch.tensor([bool(row.get(MASKED)) for row in rows])
    batch["tool_mask"][is_masked] = 0
    batch["num_items_in_batch"] = batch["tool_mask"].sum().float().clamp(min=1)
    batch["advantages"] = torch.tensor([row.get("advantage", 0.0) for row in rows])
    return batch
