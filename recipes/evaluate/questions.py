"""Puts the rows' prompts to a model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from recipes.core.rows import Row
from recipes.core.run import NO_LOSS, Placement
from recipes.data.row_kinds.completions import learnt_spans
from recipes.images.references import IMAGE_REFS, PromptIds, images_of
from recipes.images.vision import Vision
from recipes.inference.generation import Reply, reply_of
from recipes.inference.models import Models, Side
from recipes.inference.replicas import answer_batches
from recipes.planning.batching import BatchLimit, batches, halving
from recipes.terminal.progress import report_progress

_LEAST_NEW_TOKENS = 64
ReplyTo = Callable[[torch.nn.Module, Sequence[PromptIds], int], list[Reply]]  # also takes the most new tokens


@dataclass(frozen=True)
class Question:
    row: int
    turn: int  # among the row's replies
    prompt: PromptIds
    reference: Reply  # one that has not ended was cut short
    reference_tokens: int


def turns_of(
    sequences: Sequence[Row], tokenizer: PreTrainedTokenizerBase, stops: Sequence[int], vision: Vision | None = None
) -> list[list[Question]]:
    """Each row's replies, with all before one as its prompt. Text that has loss throughout asks nothing."""

    def of_row(number: int, row: Row) -> Iterator[Question]:
        ids = row["input_ids"]
        if row.get(IMAGE_REFS) and row["labels"][1] != NO_LOSS:  # only its images have none
            return
        for turn, (start, end) in enumerate(span for span in learnt_spans(row["labels"]) if span[0] > 1):
            prompt = PromptIds(ids[:start], vision.among(ids[:start], images_of(row)) if vision else ())
            yield Question(number, turn, prompt, reply_of(ids[start:end], tokenizer, stops), end - start)

    return [list(of_row(number, row)) for number, row in enumerate(sequences)]


def different_questions(rows: Sequence[Sequence[Question]], is_call: Callable[[Question], object]) -> list[Question]:
    """A chat is asked for its last reply, and for each earlier one that calls a tool."""
    questions: dict[tuple[int, ...], Question] = {}
    for turns in rows:
        for question in (*filter(is_call, turns[:-1]), *turns[-1:]):
            questions.setdefault(question.prompt, question)
    return list(questions.values())


def spread(questions: list[Question], count: int | None) -> list[Question]:
    """From all over a file, which may be sorted."""
    if count is None or count >= len(questions):
        return questions
    return [questions[index * len(questions) // count] for index in range(count)]


def enough_tokens(questions: Sequence[Question]) -> int:
    return max(_LEAST_NEW_TOKENS, 2 * max((question.reference_tokens for question in questions), default=0))


def ask(
    models: Models,
    side: Side,
    reply_to: ReplyTo,
    questions: Sequence[Question],
    name: str,
    limit: BatchLimit,
    max_new_tokens: int,
    replicas: tuple[Placement, ...] = (),
) -> list[Reply]:
    """Each question's reply. `name` is the model's, for the progress line."""
    lengths, replies = {index: len(one.prompt) for index, one in enumerate(questions)}, dict[int, Reply]()
    planned = list(batches(lengths, limit, max_new_tokens, models.max_positions))
    asked = (([questions[index].prompt for index in batch], room) for batch, room in planned)
    answer = functools.partial(_replies, reply_to)
    report_progress(f"asking the {name} model", 0)
    with closing(answer_batches(models, side, answer, asked, replicas)) as answered:
        for (batch, _), of_batch in zip(planned, answered, strict=True):
            replies |= zip(batch, of_batch, strict=True)
            report_progress(f"asking the {name} model", len(replies) / len(questions))
    return [replies[index] for index in range(len(questions))]


def _replies(reply_to: ReplyTo, model: torch.nn.Module, batch: tuple[list[PromptIds], int]) -> list[Reply]:
    prompts, room = batch
    return halving(lambda some: reply_to(model, some, room), prompts)
