"""TRL's distillation trainer, on the rows' replies where they have some, and else on the student's samples."""

from __future__ import annotations

from typing import Any

import torch
from trl import DistillationTrainer

from recipes.compat.online import set_teacher
from recipes.core.rows import Row
from recipes.core.run import Run
from recipes.data.row_kinds.prompts import has_reply
from recipes.methods.sampling.sampler import answered
from recipes.methods.sampling.trainer import SamplingTrainer
from recipes.methods.teacher.component import load_teacher
from recipes.training.steps import NUMBER


class StepDistillationTrainer(SamplingTrainer, DistillationTrainer):
    def __init__(self, run: Run, student: torch.nn.Module, args: Any) -> None:
        super().__init__(run, student, args=args)
        set_teacher(self, load_teacher(run, student))

    def roll_out(self, rows: list[Row], *, trains: bool) -> list[list[Row]]:
        """Return each row as a group of one: as it is, or with a reply that the student has sampled."""
        samples = self.sample([row for row in rows if self._is_sampled(row)], 1, trains=trains)
        with_reply = {}
        for row, (reply,) in zip(samples.rows, samples.replies, strict=True):
            with_reply[row[NUMBER]] = answered(row, reply)
        return [[with_reply.get(row[NUMBER], row)] for row in rows]

    def heaviest(self, rows: list[Row]) -> list[Row]:
        """Return the rows, with the longest possible reply in each that the student answers."""
        sampler = self.sampler
        return [sampler.longest(row) if self._is_sampled(row) else row for row in rows]

    def _is_sampled(self, row: Row) -> bool:
        """Return whether the student answers this row itself."""
        return self.run.config.teacher.replies == "student" or not has_reply(row)
