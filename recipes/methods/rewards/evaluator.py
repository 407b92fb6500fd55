"""`rewards/NAME` in `evaluate`: what the run's rewards give to each model's replies."""

from __future__ import annotations

import math
from collections.abc import Sequence

from recipes.core.config import reward_file
from recipes.core.errors import RunError
from recipes.methods.evaluator import EvaluatedRows, Evaluator, ModelOutput, RowValues
from recipes.methods.rewards.calling import Attempt, attempt_of, reward_values
from recipes.methods.rewards.functions import Reward, find_rewards
from recipes.run_folder.finished_run import IF_TRUSTED
from recipes.run_folder.schema import RunRecord


class RewardEvaluator(Evaluator):
    """Gives both models' generated replies the rewards that the run was trained by."""

    figure_names = ("reward",)
    measured_on = "replies"

    @classmethod
    def applies_to(cls, record: RunRecord) -> bool:
        return bool(record.rewards)

    @property
    def max_new_tokens(self) -> int:
        """The limit under which the run sampled its replies in training."""
        return self.run.record.max_completion_length

    def left_out(self, *, generates: bool) -> list[str]:
        """Return why any of the run's rewards will not be given."""
        if not generates:
            return ["the run's rewards are left out, since generate=0 asks for no replies"]
        refused = self._refused_rewards()
        if refused:
            return [f"a reward that is code is left out: {', '.join(refused)}. {IF_TRUSTED}"]
        return []

    def row_values(self, data: EvaluatedRows, base: ModelOutput, tuned: ModelOutput) -> list[RowValues]:
        """Return a figure for each reward. A reward that fails adds to `errors`, and the others still count."""
        if not data.are_of_the_recipes_kind:
            self.notes.append("the run's rewards are left out, since it could not be trained on these rows")
            return []
        refused = self._refused_rewards()
        rewards = find_rewards([reward for reward in self.run.record.rewards if reward not in refused])
        if not rewards:
            return []

        base_attempts = _attempts(data, base)
        tuned_attempts = _attempts(data, tuned)
        figures = []
        for reward in rewards:
            try:
                figure = _values_of(reward, base_attempts, tuned_attempts)
            except RunError as error:
                self.errors.append(str(error))
                continue
            if figure.base:
                figures.append(figure)
            elif base_attempts:
                self.notes.append(f"the reward {reward.name} applies to none of these rows")
        return figures

    def _refused_rewards(self) -> list[str]:
        """Return the run's rewards that are in a user's file. They are code, and need `allow_code=true`."""
        return [reward for reward in self.run.record.rewards if reward_file(reward) and not self.run.allows_code]


def _attempts(data: EvaluatedRows, output: ModelOutput) -> list[Attempt]:
    """Return a model's replies in the form that rewards take."""
    return [
        attempt_of(data.rows[row], data.origins[row], ids, output.tokenizer, output.stop_token_ids)
        for row, ids in output.replies
    ]


def _values_of(reward: Reward, base_attempts: Sequence[Attempt], tuned_attempts: Sequence[Attempt]) -> RowValues:
    """Return what a reward gives to both models' replies, on the prompts where it applies to both."""
    of_base = reward_values(reward, base_attempts)
    of_tuned = reward_values(reward, tuned_attempts)

    base = []
    tuned = []
    for before, after in zip(of_base, of_tuned, strict=True):
        if not math.isnan(before + after):
            base.append(before)
            tuned.append(after)
    return RowValues(f"rewards/{reward.name}", f"reward {reward.name}", base, tuned, prompts=range(len(base)))
