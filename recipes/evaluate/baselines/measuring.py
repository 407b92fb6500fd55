"""Measures each baseline that applies to a task, beside the tuned model and by the task's figure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from recipes.core.errors import UserError, first_line
from recipes.data.history import prepare_rows_again
from recipes.evaluate.baselines.examples import Examples, training_examples
from recipes.evaluate.baselines.few_shot import FewShot
from recipes.evaluate.baselines.simple import NoBaseline, commonest_answer, tfidf_answers
from recipes.evaluate.baselines.worth import BASELINE_NAMES
from recipes.evaluate.grader import ComparedModel, Grader
from recipes.evaluate.intervals import Comparison
from recipes.evaluate.questions import evenly_spaced
from recipes.evaluate.runner import ModelInputs, run_model
from recipes.evaluate.task_figure import TaskFigure
from recipes.run_folder.foreign_adapter import ForeignAdapter
from recipes.terminal.progress import report_progress

_MOST_ROWS_SCORED = 200  # by the prompted model, whose rows are several times as long
_PROMPTED = "prompted base"  # in the progress line
_NO_ROOM = (
    "the examples do not fit before these prompts, which are too long or have system messages or tools of their own"
)


@dataclass
class Baselines:
    """Measures the baselines. Afterwards `comparisons` has those that apply, and `notes` says how they were had."""

    grader: Grader
    inputs: ModelInputs  # what the tuned model was given
    figure: TaskFigure
    labels: Sequence[str]  # of the task, if it has a closed set
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def measure(self) -> None:
        """Measure each baseline that applies. Of one that applies but cannot be had, a note gives the reason."""
        measures = {}
        if self.figure.is_of_references:
            measures["commonest"] = self._commonest
        if self.figure.is_of_references and self.labels:
            measures["tfidf"] = self._tfidf
        if self.figure.measured_on == "replies":
            measures["few_shot"] = self._few_shot_by_replies
        elif self.figure.evaluator is None:
            measures["few_shot"] = self._few_shot_by_scores

        if not (measures and any(self.grader.tuned.inputs.questions_by_row)):
            return
        try:
            examples = self._training_examples()
        except NoBaseline as reason:
            self.notes.append(f"the baselines are left out, since {reason}")
            return

        for name, measure in measures.items():
            try:
                metrics = measure(examples)
                if self.figure.name not in metrics:
                    raise NoBaseline(f"{self.figure.name} gives no value for its replies")
                self.comparisons[name] = metrics[self.figure.name]
            except NoBaseline as reason:
                self.notes.append(f"{BASELINE_NAMES[name]} is left out, since {reason}")

    def _training_examples(self) -> Examples:
        """Read the run's training rows again."""
        run = self.grader.tuned.inputs.run
        if isinstance(run, ForeignAdapter):
            raise NoBaseline("the adapter's training rows are not known")
        report_progress("reading the training rows")
        try:
            data = prepare_rows_again(run, self.grader.recipe)
        except UserError as error:
            raise NoBaseline(f"the training rows cannot be read again: {first_line(error)}") from None
        if data is None and run.plugins:
            raise NoBaseline("the run's data gives other rows without its plugins, which are not run here")
        if data is None:
            raise NoBaseline("the run's data no longer gives the rows that it was trained on")

        examples = training_examples(data, self.grader.recipe.rows, run.stop_token_ids)
        if not examples.rows:
            raise NoBaseline("no training row is a prompt of text alone with a reply")
        if not examples.are_all and self.figure.is_of_references:
            self.notes.append(f"the baselines learn from a sample of {len(examples.rows):,} training rows")
        return examples

    def _commonest(self, examples: Examples) -> dict[str, Comparison]:
        return self._grade([commonest_answer(examples.rows)] * len(self.grader.questions))

    def _tfidf(self, examples: Examples) -> dict[str, Comparison]:
        report_progress("fitting TF-IDF")
        prompts = [question.prompt for question in self.grader.questions]
        return self._grade(tfidf_answers(examples.rows, prompts, self.grader.tuned.inputs.tokenizer))

    def _few_shot_by_replies(self, examples: Examples) -> dict[str, Comparison]:
        """Have the base model answer each question after the examples, or as it is where those do not fit."""
        few_shot = self._few_shot(examples)
        questions = list(self.inputs.questions)
        prompted = 0
        for position, question in enumerate(questions):
            if few_shot.fits(question.prompt, self.inputs.max_new_tokens):
                questions[position] = few_shot.in_question(question)
                prompted += 1
        self._note_examples(few_shot, prompted, len(questions))

        evaluator = self.figure.evaluator
        inputs = replace(self.inputs, sequences=(), general_chats=(), general_questions=(), harness=None, evaluators=())
        if evaluator:
            inputs = replace(inputs, evaluators=[evaluator])
        ours = self.grader.tuned.inputs
        results = run_model(ours.models, "base", _PROMPTED, replace(inputs, questions=questions))
        if evaluator:
            return self.grader.by_evaluator(evaluator, ComparedModel(ours, results, reference_scores=[]))
        return self._grade([reply.text for reply in results.replies])

    def _few_shot_by_scores(self, examples: Examples) -> dict[str, Comparison]:
        """Have the base model score some of the rows after the examples, or as they are where those do not fit."""
        few_shot = self._few_shot(examples)
        data = self.grader.data
        positions = evenly_spaced(range(len(data.rows)), _MOST_ROWS_SCORED)
        sequences = []
        prompted = 0
        for position in positions:
            of_row = data.kind.sequences(data.rows[position])
            if all(few_shot.fits(sequence["input_ids"]) for sequence in of_row):
                of_row = [few_shot.in_sequence(sequence) for sequence in of_row]
                prompted += 1
            sequences += of_row
        self._note_examples(few_shot, prompted, len(positions))

        tuned = self.grader.tuned
        results = run_model(tuned.inputs.models, "base", _PROMPTED, ModelInputs(sequences, general_chats=()))
        metrics, _ = self.grader.by_scores(results.scores, tuned.reference_scores, positions)
        return metrics

    def _few_shot(self, examples: Examples) -> FewShot:
        assert self.inputs.responder
        max_positions = self.grader.tuned.inputs.models.max_positions
        return FewShot.of(examples.first_turns, self.inputs.responder, self.labels, max_positions)

    def _note_examples(self, few_shot: FewShot, prompted: int, total: int) -> None:
        """Note what the base model was shown, and before how many of the prompts. Raise `NoBaseline` if before none."""
        if not prompted:
            raise NoBaseline(_NO_ROOM)
        note = f"the prompted base model was shown {few_shot.shots} of the training rows"
        if few_shot.has_instruction and self.inputs.schema is not None:
            note += " and the schema"
        elif few_shot.has_instruction:
            note += " and the labels"
        if prompted < total:
            note += f", except before {total - prompted:,} of {total:,} prompts: {_NO_ROOM}"
        self.notes.append(note)

    def _grade(self, replies: Sequence[str]) -> dict[str, Comparison]:
        return self.grader.by_replies(replies, self.grader.tuned.inputs.find_calls).metrics
