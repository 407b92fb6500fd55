"""Sets a model beside the tuned one, by its replies, by its scores of the rows, or by one of the run's evaluators."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from recipes.compat.library_fields import field_defaults
from recipes.config.compose import compose
from recipes.core.margins import NO_GAIN
from recipes.core.rows import Scored
from recipes.core.run import Recipe
from recipes.evaluate.intervals import Comparison, Sample
from recipes.evaluate.measures import RecipeFigures, compare_scores, figures_by_row
from recipes.evaluate.questions import Question
from recipes.evaluate.replies import Grades, grade_replies
from recipes.evaluate.runner import EvaluationOptions, ModelResults, RunInputs
from recipes.evaluate.tasks.calls import FindCalls
from recipes.evaluate.tasks.findings import Answered
from recipes.methods.evaluator import EvaluatedRows, Evaluator, ModelOutput

_FIGURES_OF_THE_MARGIN = ("reward_accuracy", "ranking_accuracy", "reward_margin")


@dataclass(frozen=True)
class ComparedModel:
    """A model after it has been run on the rows."""

    inputs: RunInputs
    results: ModelResults
    reference_scores: list[Scored]  # by the model that its run began from, against which preferences are measured


@dataclass(frozen=True)
class Grader:
    """Compares the tuned model with any other on the same rows and questions. The other is each figure's `base`."""

    recipe: Recipe
    data: EvaluatedRows
    questions: Sequence[Question]
    tuned: ComparedModel
    options: EvaluationOptions

    @functools.cached_property
    def prompts(self) -> list[str]:
        """Each question's prompt as text."""
        return [self.tuned.inputs.prompt_text(question) for question in self.questions]

    def has_good_reference(self, question: Question) -> bool:
        return self.data.kind.shows_a_good_reply(self.data.rows[question.row])

    def by_replies(self, replies: Sequence[str], find_calls: FindCalls) -> Grades:
        """Grade the other model's reply to each question, where the reference is a good reply that was not cut short.

        The result's `is_right` is by the position of the question.
        """
        answers = {}
        for position, question in enumerate(self.questions):
            if question.reference.has_ended and self.has_good_reference(question):
                answers[position] = Answered(
                    origin=self.data.origins[question.row],
                    prompt=self.prompts[position],
                    reference=question.reference.text,
                    base=replies[position],
                    tuned=self.tuned.results.replies[position].text,
                )

        inputs = self.tuned.inputs
        classes = list(inputs.responder.classes)
        grades = grade_replies(
            list(answers.values()), classes, find_calls, inputs.find_calls, self.options.user_metrics
        )
        positions = list(answers)
        grades.is_right = {positions[index]: is_right for index, is_right in grades.is_right.items()}
        return grades

    def by_evaluator(self, evaluator: Evaluator, other: ComparedModel) -> dict[str, Comparison]:
        """Ask an evaluator for its figures' values on each row, and return their means and intervals by name."""

        def output_of(model: ComparedModel) -> ModelOutput:
            answered = zip(self.questions, model.results.replies, strict=True)
            return ModelOutput(
                measured=model.results.measured[evaluator],
                replies=[(question.row, list(reply.ids)) for question, reply in answered],
                tokenizer=model.inputs.tokenizer,
                stop_token_ids=model.inputs.run.stop_token_ids,
            )

        metrics = {}
        for figure in evaluator.row_values(self.data, output_of(other), output_of(self.tuned)):
            sample = Sample(figure.prompts, figure.weights)
            metrics[figure.name] = sample.compare_hits_or_means(
                figure.label, figure.base, figure.tuned, better=figure.better
            )
        return metrics

    def by_scores(
        self, scores: Sequence[Scored], reference_scores: Sequence[Scored], positions: Sequence[int]
    ) -> tuple[dict[str, Comparison], list[str]]:
        """Compare by how likely each model finds the rows at these positions, and return the figures with any notes.

        `scores` are the other model's, of those rows alone. `reference_scores` are its starting model's, of all rows.
        """
        rows = [self.data.rows[position] for position in positions]
        tuned_scores = self._of_rows(self.tuned.results.scores, positions)
        if self.recipe.score is None or not self.data.are_of_the_recipes_kind:
            return compare_scores(self.data.kind, rows, scores, tuned_scores, None), []

        settings = dict(self.tuned.inputs.run.record.train_settings)
        if not settings:  # an adapter of plain PEFT has none
            settings = compose(self.recipe, names_data=True).trainer_settings
        score_row = functools.partial(self.recipe.score, field_defaults(self.recipe.config_class) | settings)
        tuned_reference = self._of_rows(self.tuned.reference_scores, positions)
        figures = RecipeFigures(
            base=figures_by_row(scores, self._of_rows(reference_scores, positions), len(rows), score_row),
            tuned=figures_by_row(tuned_scores, tuned_reference, len(rows), score_row),
        )

        metrics = compare_scores(self.data.kind, rows, scores, tuned_scores, figures)
        if not figures.have_no_margin(self.tuned.inputs.run.record.train_settings):
            return metrics, []
        for name in metrics.keys() & _FIGURES_OF_THE_MARGIN:
            metrics[name] = replace(metrics[name], verdict="within noise")
        return metrics, [NO_GAIN]

    def _of_rows(self, scores: Sequence[Scored], positions: Sequence[int]) -> list[Scored]:
        """Return the scores of all sequences of the rows at these positions, given those of every row."""
        per_row = len(scores) // len(self.data.rows)
        return [scores[position * per_row + sequence] for position in positions for sequence in range(per_row)]
