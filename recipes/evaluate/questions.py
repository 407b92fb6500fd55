"""Finds the prompts in tokenized rows, and has a model reply to them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

import torch
from transformers import PreTrainedTokenizerBase

from recipes.core.rows import Row
from recipes.core.run import NO_LOSS, Placement
from recipes.data.row_kinds.completions import learnt_spans
from recipes.images.references import IMAGE_REFS, PromptIds, images_of
from recipes.images.vision import Vision
from recipes.inference.generation import Reply, decode_reply
from recipes.inference.models import Models, Side
from recipes.inference.replicas import answer_batches
from recipes.planning.batching import BatchLimit, batch_prompts, retry_in_halves
from recipes.terminal.progress import report_progress

_LEAST_NEW_TOKENS = 64
Item = TypeVar("Item")
ReplyTo = Callable[[torch.nn.Module, Sequence[PromptIds], int], list[Reply]]  # also takes the most new tokens


@dataclass(frozen=True)
class Question:
    """One of a row's replies, with all that comes before it as its prompt."""

    row: int  # the row's position
    turn: int  # the reply's position among the row's replies
    prompt: PromptIds
    reference: Reply  # one that has not ended was cut short
    reference_tokens: int


def questions_of(
    sequences: Sequence[Row], tokenizer: PreTrainedTokenizerBase, stops: Sequence[int], vision: Vision | None = None
) -> list[list[Question]]:
    """Return for each sequence a question for each of its replies. Text that has loss throughout has no questions."""

    def questions_in(position: int, sequence: Row) -> list[Question]:
        if sequence.get(IMAGE_REFS) and sequence["labels"][1] != NO_LOSS:  # text in which only the images have no loss
            return []
        ids = sequence["input_ids"]
        questions: list[Question] = []
        for start, end in learnt_spans(sequence["labels"]):
            if start <= 1:  # there is no prompt before it
                continue
            if vision:
                prompt = PromptIds(ids[:start], vision.images_in_tokens(ids[:start], images_of(sequence)))
            else:
                prompt = PromptIds(ids[:start], ())
            reference = decode_reply(ids[start:end], tokenizer, stops)
            questions.append(Question(position, len(questions), prompt, reference, end - start))
        return questions

    return [questions_in(position, sequence) for position, sequence in enumerate(sequences)]


def distinct_questions(
    questions_by_row: Sequence[Sequence[Question]], expects_tool_call: Callable[[Question], bool]
) -> list[Question]:
    """Return each row's last question, and each earlier one whose reply calls a tool. No prompt is returned twice."""
    by_prompt: dict[tuple[int, ...], Question] = {}
    for questions in questions_by_row:
        for question in questions:
            if question is questions[-1] or expects_tool_call(question):
                by_prompt.setdefault(question.prompt, question)
    return list(by_prompt.values())


def evenly_spaced(items: Sequence[Item], count: int) -> list[Item]:
    """Return up to `count` items from all over the list, since a file may be sorted."""
    if count >= len(items):
        return list(items)
    return [items[index * len(items) // count] for index in range(count)]


def token_limit_for(questions: Sequence[Question]) -> int:
    """Return a limit on the tokens of a reply: twice the longest reference, and at least 64."""
    longest = max((question.reference_tokens for question in questions), default=0)
    return max(_LEAST_NEW_TOKENS, 2 * longest)


def generate_replies(
    models: Models,
    side: Side,
    reply_to: ReplyTo,
    questions: Sequence[Question],
    name: str,
    limit: BatchLimit,
    max_new_tokens: int,
    replicas: tuple[Placement, ...] = (),
) -> list[Reply]:
    """Return the base or the tuned model's reply to each question. `name` stands for the model in the progress line."""
    lengths = {index: len(question.prompt) for index, question in enumerate(questions)}
    limit = limit.with_room_for_opening(question.prompt for question in questions)
    planned = list(batch_prompts(lengths, limit, max_new_tokens, models.max_positions))
    prompt_batches = (([questions[index].prompt for index in indices], room) for indices, room in planned)
    answer = functools.partial(_reply_to_batch, reply_to)

    replies: dict[int, Reply] = {}
    report_progress(f"asking the {name} model", 0)
    with closing(answer_batches(models, side, answer, prompt_batches, replicas)) as answered:
        for (indices, _), of_batch in zip(planned, answered, strict=True):
            replies.update(zip(indices, of_batch, strict=True))
            report_progress(f"asking the {name} model", len(replies) / len(questions))
    return [replies[index] for index in range(len(questions))]


def _reply_to_batch(reply_to: ReplyTo, model: torch.nn.Module, batch: tuple[list[PromptIds], int]) -> list[Reply]:
    """Return the replies to a batch of prompts with its limit on new tokens. A batch that does not fit is halved."""
    prompts, max_new_tokens = batch
    return retry_in_halves(lambda some: reply_to(model, some, max_new_tokens), prompts)
