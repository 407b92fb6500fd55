"""Runs one model over the rows, their prompts and the general chats."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from recipes.core.rows import Row, Scored
from recipes.data.for_scoring import rows_for_drift
from recipes.evaluate.harness import Harness, TaskScore
from recipes.evaluate.questions import Question, evenly_spaced, generate_replies, questions_of, token_limit_for
from recipes.evaluate.tasks.calls import call_finder
from recipes.evaluate.tasks.findings import MOSTLY
from recipes.evaluate.tasks.user_metric import Metric
from recipes.images.references import IMAGE_REFS
from recipes.images.vision import Vision
from recipes.inference.generation import Reply
from recipes.inference.models import Models, Side
from recipes.inference.responder import Responder, default_token_limit
from recipes.inference.schemas import Schema
from recipes.methods.evaluator import Evaluator
from recipes.run_folder.finished_run import FinishedRun
from recipes.terminal.progress import report_progress
from recipes.training.drift import Anchor, anchors_of, divergences
from recipes.training.logit_pieces import MICRO_BATCH_LIMIT, ROWS_SORTED_TOGETHER, logit_pieces
from recipes.training.scoring import Scorer

_GENERAL_TOKENS = 48  # at most, in a reply to a general chat
_REFERENCES_CHECKED = 200  # at most, to see whether the rows have the shape that the run learnt
_BATCH_SIZE = 16  # without a GPU, and for the harness's tasks
_PROMPTS_FOR_FREE_REPLIES = 100
_PROMPTS_FOR_LABELS = 500  # which take few tokens

PromptCount = int | Literal["auto", "all"]


@dataclass(frozen=True)
class EvaluationOptions:
    """What is to be measured beside the rows' loss, and within which limits."""

    prompt_count: PromptCount  # to generate replies to
    max_new_tokens: int  # 0 goes by the references
    batch_size: int | None  # None goes by the device
    user_metrics: Mapping[str, Metric]
    harness: Harness | None
    evaluators: Sequence[Evaluator]
    measures_baselines: bool
    uses_classes: bool  # whether replies are held to the run's closed set of labels, if it has one
    schema: Schema | None = None  # that replies are held to
    schema_is_given: bool = False  # by the user. The run's own holds only where the references fit it


@dataclass(frozen=True)
class ModelInputs:
    """All that a model is given, in its own tokens. With only the first two fields, it generates nothing."""

    sequences: Sequence[Row]  # to score
    general_chats: Sequence[Row]  # to measure drift on
    responder: Responder | None = None  # for the questions
    answers_freely: bool = True  # or else with one of the run's labels, or within the responder's schema
    questions: Sequence[Question] = ()
    general_questions: Sequence[Question] = ()
    max_new_tokens: int = 0
    batch_size: int | None = None
    harness: Harness | None = None
    evaluators: Sequence[Evaluator] = ()

    @property
    def schema(self) -> Schema | None:
        """The schema that the replies to the questions are held to, if any."""
        return self.responder.schema if self.responder else None


@dataclass(frozen=True)
class ModelResults:
    """What a model gave for its `ModelInputs`."""

    scores: list[Scored]
    replies: list[Reply]
    general_replies: list[Reply]
    anchors: Sequence[Anchor]  # what drift was measured from: another model's if it was given them, or else its own
    drift: list[float]  # each general chat's sum
    task_scores: dict[str, TaskScore]
    measured: dict[Evaluator, list[float]]


class RunInputs:
    """The rows and the general chats in one run's tokens, and the questions that they hold."""

    def __init__(self, run: FinishedRun, models: Models, sequences_by_row: Sequence[Sequence[Row]]) -> None:
        self.run = run
        self.models = models
        self.tokenizer = models.tokens.tokenizer
        self.sequences = [sequence for of_row in sequences_by_row for sequence in of_row]
        self.general_chats = rows_for_drift(run)
        self._vision = _vision_for(self.sequences, models)
        self.responder = Responder(run, self.tokenizer, self._vision)
        self.find_calls = call_finder(run, self.responder.prompter)

        first_sequences = [of_row[0] for of_row in sequences_by_row]
        self.questions_by_row = questions_of(first_sequences, self.tokenizer, run.stop_token_ids, self._vision)
        self.general_questions: list[Question] = []
        for of_chat in questions_of(self.general_chats, self.tokenizer, run.stop_token_ids):
            self.general_questions += of_chat

    def prompt_text(self, question: Question) -> str:
        """Return a question's prompt as text, with a short mark in place of each image's tokens."""
        text = self.tokenizer.decode(list(question.prompt), clean_up_tokenization_spaces=False)
        if self._vision:
            return self._vision.abbreviate_images(text, question.prompt.images)
        return text

    def expects_tool_call(self, question: Question) -> bool:
        """Return whether a question's reference calls a tool."""
        return bool(self.find_calls(self.prompt_text(question), question.reference.text))

    def prompt_count(self, questions: Sequence[Question], options: EvaluationOptions) -> int:
        """Return how many of these questions are to be asked."""
        if options.prompt_count == "all":
            return len(questions)
        if options.prompt_count != "auto":
            return options.prompt_count
        if options.uses_classes and self._references_are_classes(questions):
            return _PROMPTS_FOR_LABELS
        return _PROMPTS_FOR_FREE_REPLIES

    def schema_for(self, questions: list[Question], options: EvaluationOptions) -> Schema | None:
        """Return the schema that both models are held to: the user's, or the run's own if most references fit it."""
        if options.schema is None or not questions:
            return None
        if options.schema_is_given or self.references_fit(questions, options.schema):
            return options.schema
        return None

    def references_fit(self, questions: list[Question], schema: Schema) -> bool:
        """Return whether most of the questions' references fit a schema."""
        checked = evenly_spaced(questions, _REFERENCES_CHECKED)
        fitting = sum(self.responder.fits(schema, asked.prompt, asked.reference.ids) for asked in checked)
        return fitting >= MOSTLY * len(checked)

    def for_model(
        self, questions: Sequence[Question], options: EvaluationOptions, schema: Schema | None
    ) -> ModelInputs:
        """Return all that this run's model is given. The questions may be in another run's tokens."""
        own_questions = [self._in_own_tokens(question) for question in questions]
        general_questions = [] if options.prompt_count == 0 else self.general_questions
        if schema is None:
            responder = self.responder
            is_held = options.uses_classes and self._references_are_classes(own_questions)
        else:
            responder = Responder(self.run, self.tokenizer, self._vision, schema=schema)
            is_held = True
        return ModelInputs(
            sequences=self.sequences,
            general_chats=self.general_chats,
            responder=responder,
            answers_freely=not is_held,
            questions=own_questions,
            general_questions=general_questions,
            max_new_tokens=options.max_new_tokens or self._default_token_limit(own_questions),
            batch_size=options.batch_size,
            harness=options.harness,
            evaluators=options.evaluators,
        )

    def _in_own_tokens(self, question: Question) -> Question:
        """Return this run's question for the same row and turn, or for the row's last turn if it has fewer."""
        of_row = self.questions_by_row[question.row]
        return of_row[min(question.turn, len(of_row) - 1)]

    def _default_token_limit(self, questions: Sequence[Question]) -> int:
        """Return the most tokens of a reply. A model that learnt to think gets room for that beyond the references."""
        if self.run.record.run.has_thoughts:
            return default_token_limit(self.run, least=token_limit_for(questions))
        return token_limit_for(questions)

    def _references_are_classes(self, questions: Sequence[Question]) -> bool:
        """Return whether most references are among the run's labels, which those of another task's rows are not."""
        known = sum(question.reference.text.strip() in self.responder.classes for question in questions)
        return known > 0 and known >= MOSTLY * len(questions)


def run_model(
    models: Models, side: Side, name: str, inputs: ModelInputs, anchors: Sequence[Anchor] | None = None
) -> ModelResults:
    """Load the base or the tuned model, and return its scores, its drift and its replies.

    `name` stands for the model in the progress line. Drift is measured from `anchors`, which are what another model
    expects in the general chats. Without them the drift is 0, and the results have this model's own anchors.
    """
    report_progress(f"loading the {name} model")
    vision = _vision_for(inputs.sequences, models)
    with models.using(side) as model:
        scores = _score(model, inputs.sequences, name, vision)

        general_logits = logit_pieces(model, inputs.general_chats)
        if anchors is None:
            anchors = anchors_of(general_logits)
            drift = [0.0] * len(inputs.general_chats)
        else:
            drift = divergences(general_logits, anchors)

        task_scores = {}
        if inputs.harness:
            task_scores = inputs.harness.run(model, models.tokens.tokenizer, name, inputs.batch_size or _BATCH_SIZE)
        measured = {evaluator: evaluator.measure(model) for evaluator in inputs.evaluators}
    del model, general_logits  # so that replicas can have the model's memory

    replies, general_replies = _generate(models, side, name, inputs)
    return ModelResults(scores, replies, general_replies, anchors, drift, task_scores, measured)


def _score(model: torch.nn.Module, sequences: Sequence[Row], name: str, vision: Vision | None) -> list[Scored]:
    """Return how likely the model finds each sequence's tokens. `name` stands for the model in the progress line."""
    scorer = Scorer(model, model.device, MICRO_BATCH_LIMIT, vision=vision)
    scored: list[Scored] = []

    def show_progress(done_in_window: int) -> None:
        report_progress(f"scoring the {name} model", (len(scored) + done_in_window) / len(sequences))

    for first in range(0, len(sequences), ROWS_SORTED_TOGETHER):
        window = sequences[first : first + ROWS_SORTED_TOGETHER]
        for sequence, scores in zip(window, scorer.score(window, show_progress), strict=True):
            scored.append(Scored(scores.log_probs, scores.is_top1, scores.log_sum_sq_probs, sequence))
    return scored


def _generate(models: Models, side: Side, name: str, inputs: ModelInputs) -> tuple[list[Reply], list[Reply]]:
    """Return the model's replies to the rows' questions, and its replies to the general questions.

    The general ones are never held to labels or a schema, since they show what the model can still say freely.
    """
    if inputs.responder is None:
        return [], []
    limit = models.batch_limit(inputs.batch_size, without_gpu=_BATCH_SIZE)

    freely = functools.partial(inputs.responder.replies, freely=True)
    general_tokens = min(inputs.max_new_tokens, _GENERAL_TOKENS)
    general_replies = generate_replies(models, side, freely, inputs.general_questions, name, limit, general_tokens)

    as_trained = functools.partial(
        inputs.responder.replies, freely=inputs.answers_freely, with_probability=side == "tuned"
    )
    replicas = models.devices.replicas_for(len(inputs.questions))
    replies = generate_replies(models, side, as_trained, inputs.questions, name, limit, inputs.max_new_tokens, replicas)
    return replies, general_replies


def _vision_for(sequences: Sequence[Row], models: Models) -> Vision | None:
    """If any sequence has an image, have the models load their vision tower, and return what prepares the images."""
    if any(sequence.get(IMAGE_REFS) for sequence in sequences):
        return models.enable_vision()
    return None
