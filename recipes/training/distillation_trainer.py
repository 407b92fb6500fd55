"""TRL's distillation trainer, on the rows' replies where they have some, and else on the student's samples."""

from __future__ import annotations

from recipes.compat.unpaired import GivenSamplesDistillationTrainer
from recipes.core.rows import Row
from recipes.data.row_kinds.prompts import has_reply
from recipes.training.sampling import answered
from recipes.training.sampling_trainer import SamplingTrainer
from recipes.training.steps import NUMBER


class StepDistillationTrainer(SamplingTrainer, GivenSamplesDistillationTrainer):
    def roll_out(self, rows: list[Row], *, trains: bool) -> list[list[Row]]:
        asked = list(filter(self._is_sampled, rows))
        replies = self.sampler.replies(asked, 1, self.state.global_step if trains else None) if asked else []
        sampled = {row[NUMBER]: answered(row, reply) for row, (reply,) in zip(asked, replies, strict=True)}
        return [[sampled.get(row[NUMBER], row)] for row in rows]

    def heaviest(self, rows: list[Row]) -> list[Row]:
        return [self.sampler.longest(row) if self._is_sampled(row) else row for row in rows]

    def _is_sampled(self, row: Row) -> bool:
        return self._run.config.teacher.replies == "student" or not has_reply(row)
