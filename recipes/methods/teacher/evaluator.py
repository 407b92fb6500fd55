"""`teacher_kl` in `evaluate`: how far each model is from the run's teacher on the rows' replies."""

from __future__ import annotations

from typing import TYPE_CHECKING

from recipes.config.compose import compose
from recipes.config.recipes import DEFAULT_RECIPE
from recipes.core.errors import UserError, first_line
from recipes.core.rows import Row
from recipes.methods.evaluator import EvaluatedRows, Evaluator, ModelOutput, RowValues
from recipes.methods.teacher.component import Teacher
from recipes.models.hub import fetch_weights
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.schema import RunRecord
from recipes.terminal.progress import report_progress

if TYPE_CHECKING:
    import torch

    from recipes.inference.models import Models
    from recipes.training.drift import Anchor

_FIGURE = "teacher_kl"


class TeacherEvaluator(Evaluator):
    """Measures each model's KL divergence from the teacher, in nats a token."""

    figure_names = (_FIGURE,)
    measured_on = "scores"

    def __init__(self, run: FinishedRun) -> None:
        super().__init__(run)
        # Both stay empty if the teacher cannot be asked.
        self._rows: list[Row] = []
        self._anchors: list[Anchor] = []

    @classmethod
    def applies_to(cls, record: RunRecord) -> bool:
        return record.teacher is not None

    def prepare(self, models: Models, data: EvaluatedRows) -> None:
        """Load the teacher, and keep what it expects at each token of the rows' good replies."""
        from recipes.training.drift import anchors_of
        from recipes.training.logit_pieces import logit_pieces

        rows = [row for row in data.rows if data.kind.shows_a_good_reply(row)]
        if not data.are_shared:
            self.notes.append("teacher_kl is left out, since the two models are given other tokens for these rows")
            return
        if not rows:
            self.notes.append(
                "these rows have no replies to measure teacher_kl on. The run's held-out loss is on its own samples"
            )
            return
        try:
            teacher = self._find_teacher()
        except UserError as error:
            self.notes.append(f"the KL from the teacher is left out, since {first_line(error)}")
            return

        report_progress("asking the teacher")
        with models.for_model(teacher.model, teacher.quantizer).using("tuned") as model:
            self._anchors = anchors_of(logit_pieces(model, rows))
        if self._anchors:
            self._rows = rows

    def measure(self, model: torch.nn.Module) -> list[float]:
        """Return the model's divergence from the teacher on each row, summed over the row's tokens."""
        from recipes.training.drift import divergences
        from recipes.training.logit_pieces import logit_pieces

        return divergences(logit_pieces(model, self._rows), self._anchors)

    def row_values(self, data: EvaluatedRows, base: ModelOutput, tuned: ModelOutput) -> list[RowValues]:
        """Return both models' divergences from the teacher, or nothing if the teacher could not be asked."""
        if not self._anchors:
            return []
        divergence = RowValues(
            name=_FIGURE,
            label="KL from the teacher",
            base=base.measured,
            tuned=tuned.measured,
            prompts=[tuple(data.kind.prompt(row)) for row in self._rows],
            weights=[len(anchor.ids) for anchor in self._anchors],
            better=-1,
        )
        return [divergence]

    def _find_teacher(self) -> Teacher:
        """Return the run's teacher with its weights downloaded. Raise `UserError` if it is gone or has changed."""
        record = self.run.record
        settings = {"model": self.run.model, "teacher": record.teacher, "force": True}
        teacher = Teacher.find(compose(DEFAULT_RECIPE, names_data=True).model_copy(update=settings))
        if teacher.model.digest != record.teacher_digest:
            raise UserError("its weights have changed")
        fetch_weights(teacher.model.name, teacher.model.revision)
        return teacher
