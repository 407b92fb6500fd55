"""Runs one model over the rows, the questions and the general chats."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from recipes.core.rows import Row, Scored
from recipes.data.for_scoring import rows_for_drift
from recipes.evaluate.harness import Figure, Harness
from recipes.evaluate.likelihood import score
from recipes.evaluate.questions import Question, ask, enough_tokens, turns_of
from recipes.evaluate.tasks.calls import call_finder
from recipes.evaluate.tasks.findings import MOSTLY
from recipes.evaluate.tasks.own import Metric
from recipes.images.references import IMAGE_REFS
from recipes.images.vision import Vision
from recipes.inference.generation import Reply
from recipes.inference.models import Models, Side
from recipes.inference.responder import Responder, token_limit
from recipes.run_folder.finished_run import FinishedRun
from recipes.terminal.progress import report_progress
from recipes.training.drift import Anchor, anchors_of, divergences
from recipes.training.logit_pieces import logit_pieces

_GENERAL_TOKENS = 48
_BATCH_SIZE = 16  # without a GPU, and for the harness's tasks


@dataclass(frozen=True)
class Workload:
    """All that a model is given, in its own tokens."""

    sequences: Sequence[Row]
    general: Sequence[Row]
    responder: Responder | None = None  # for the questions
    answers_freely: bool = True
    questions: Sequence[Question] = ()
    general_questions: Sequence[Question] = ()
    max_new_tokens: int = 0
    batch_size: int | None = None
    harness: Harness | None = None
    taught: Sequence[Row] = ()
    of_teacher: Sequence[Anchor] = ()  # for those


@dataclass(frozen=True)
class Results:
    scores: list[Scored]
    replies: list[Reply]
    general_replies: list[Reply]
    anchors: Sequence[Anchor]  # its own, unless it was given those to drift from
    drift: list[float]  # each general chat's sum
    tasks: dict[str, Figure]
    from_teacher: list[float]


@dataclass(frozen=True)
class EvaluationOptions:
    prompts: int | None  # None is all
    max_new_tokens: int  # 0 goes by the references
    batch_size: int | None  # None goes by the device
    metrics: Mapping[str, Metric]
    harness: Harness | None
    takes_classes: bool = True


class Reader:
    """A run's view of the rows and the general chats."""

    def __init__(self, run: FinishedRun, models: Models, sequences: Sequence[Sequence[Row]]) -> None:
        self.run, self.models, tokenizer = run, models, models.tokens.tokenizer
        self.sequences, self.general = [one for row in sequences for one in row], rows_for_drift(run)
        self._vision = _vision_for(self.sequences, models)
        self.responder = Responder(run, tokenizer, self._vision)
        self.find_calls = call_finder(run, self.responder.prompter)
        self.turns = turns_of([row[0] for row in sequences], tokenizer, run.stop_token_ids, self._vision)
        self.general_questions = [
            one for turns in turns_of(self.general, tokenizer, run.stop_token_ids) for one in turns
        ]

    def text(self, question: Question) -> str:
        text = self.models.tokens.tokenizer.decode(list(question.prompt), clean_up_tokenization_spaces=False)
        return self._vision.abridged(text, question.prompt.images) if self._vision else text

    def is_call(self, question: Question) -> bool:
        return bool(self.find_calls(self.text(question), question.reference.text))

    def workload(self, questions: Sequence[Question], asking: EvaluationOptions) -> Workload:
        own = [self.turns[one.row][min(one.turn, len(self.turns[one.row]) - 1)] for one in questions]
        general = self.general_questions if asking.prompts != 0 else []
        limit = asking.max_new_tokens or self._token_limit(own)
        return Workload(
            sequences=self.sequences,
            general=self.general,
            responder=self.responder,
            answers_freely=not (asking.takes_classes and self._are_of_its_classes(own)),
            questions=own,
            general_questions=general,
            max_new_tokens=limit,
            batch_size=asking.batch_size,
            harness=asking.harness,
        )

    def _token_limit(self, questions: Sequence[Question]) -> int:
        """A model that learnt to think needs room for that, though the references may have no thoughts."""
        if self.run.record.run.has_thoughts:
            return token_limit(self.run, least=enough_tokens(questions))
        return enough_tokens(questions)

    def _are_of_its_classes(self, questions: Sequence[Question]) -> bool:
        """Rows of another task than the run's have other replies."""
        known = sum(question.reference.text.strip() in self.responder.classes for question in questions)
        return known > 0 and known >= MOSTLY * len(questions)


def examine(models: Models, side: Side, name: str, work: Workload, anchors: Sequence[Anchor] | None = None) -> Results:
    report_progress(f"loading the {name} model")
    tokenizer, vision = models.tokens.tokenizer, _vision_for(work.sequences, models)
    with models.using(side) as model:
        scores = score(model, work.sequences, name, vision)
        if anchors is None:
            anchors, drift = anchors_of(logit_pieces(model, work.general)), [0.0] * len(work.general)
        else:
            drift = divergences(logit_pieces(model, work.general), anchors)
        tasks = work.harness.run(model, tokenizer, name, work.batch_size or _BATCH_SIZE) if work.harness else {}
        from_teacher = divergences(logit_pieces(model, work.taught), work.of_teacher)
    del model  # so that replicas can have its memory
    replies, general_replies = _asked(models, side, name, work)
    return Results(scores, replies, general_replies, anchors, drift, tasks, from_teacher)


def _asked(models: Models, side: Side, name: str, work: Workload) -> tuple[list[Reply], list[Reply]]:
    """The replies to the rows' questions, and to the general ones, which show what the model can still say freely."""
    if work.responder is None:
        return [], []
    limit = models.batch_limit(work.batch_size, without_gpu=_BATCH_SIZE)
    freely, most = functools.partial(work.responder.replies, freely=True), min(work.max_new_tokens, _GENERAL_TOKENS)
    general_replies = ask(models, side, freely, work.general_questions, name, limit, most)
    as_trained = functools.partial(work.responder.replies, freely=work.answers_freely)
    replicas = models.devices.replicas_for(len(work.questions))
    return ask(models, side, as_trained, work.questions, name, limit, work.max_new_tokens, replicas), general_replies


def _vision_for(sequences: Sequence[Row], models: Models) -> Vision | None:
    return models.take_images() if any(row.get(IMAGE_REFS) for row in sequences) else None
