"""Puts the rows' prompts to a model, and sets its replies against theirs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

import torch
from transformers import PreTrainedTokenizerBase

from recipes.core.rows import Row
from recipes.core.run import NO_LOSS
from recipes.evaluation.answers import ends_in_a_number, final_number, is_exact
from recipes.evaluation.intervals import Comparison, Sample
from recipes.inference.generation import Reply, generate, reply_of
from recipes.terminal.progress import report_progress

_NEW_TOKENS = (64, 1024)  # the least and the most, where the references decide
_MOSTLY = 0.8


@dataclass(frozen=True)
class Question:
    prompt: tuple[int, ...]
    reference: Reply  # one that has not ended was cut short
    reference_tokens: int


def questions_in(sequences: Sequence[Row], tokenizer: PreTrainedTokenizerBase, stops: Sequence[int]) -> list[Question]:
    """The last reply of each, with all before it as the prompt. Text that has loss throughout asks nothing."""
    questions: dict[tuple[int, ...], Question] = {}
    for ids, labels in map(itemgetter("input_ids", "labels"), sequences):
        start = len(labels) - labels[::-1].index(NO_LOSS)
        if start > 1:
            prompt = tuple(ids[:start])
            questions.setdefault(prompt, Question(prompt, reply_of(ids[start:], tokenizer, stops), len(ids) - start))
    return list(questions.values())


def enough_tokens(questions: Sequence[Question]) -> int:
    least, most = _NEW_TOKENS
    return max(least, min(most, 2 * max(question.reference_tokens for question in questions)))


def ask(
    model: torch.nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    questions: Sequence[Question],
    name: str,
    *,
    batch_size: int,
    max_new_tokens: int,
    max_positions: int | None,
) -> list[Reply]:
    """A batch has prompts of about one length. Those near the model's limit go alone, as it leaves each less room."""
    order = sorted(range(len(questions)), key=lambda index: -len(questions[index].prompt))
    replies: dict[int, Reply] = {}
    while order:
        report_progress(f"asking the {name} model", len(replies) / len(questions))
        positions_left = max_positions - len(questions[order[0]].prompt) if max_positions else max_new_tokens
        batch = order[: batch_size if positions_left >= max_new_tokens else 1]
        try:
            prompts = [questions[index].prompt for index in batch]
            answers = generate(model, tokenizer, prompts, max_new_tokens=min(positions_left, max_new_tokens))
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
            batch_size = len(batch) // 2
            continue
        replies |= zip(batch, answers, strict=True)
        order = order[len(batch) :]
    return [replies[index] for index in range(len(questions))]


def compare_replies(
    questions: Sequence[Question], replies: Mapping[str, Sequence[Reply]]
) -> Iterator[tuple[str, Comparison]]:
    sides = replies["base"], replies["tuned"]
    whole = {index: one.reference.text for index, one in enumerate(questions) if one.reference.has_ended}
    if whole:
        exact = ([is_exact(side[index].text, text) for index, text in whole.items()] for side in sides)
        yield "exact_match", Sample(list(whole)).hits("exact match", *exact)
    numbers = {index: final_number(text) for index, text in whole.items() if ends_in_a_number(text)}
    if numbers and len(numbers) >= _MOSTLY * len(whole):
        right = ([final_number(side[index].text) == number for index, number in numbers.items()] for side in sides)
        yield "final_number_match", Sample(list(numbers)).hits("final-number match", *right)
    ended = ([reply.has_ended for reply in side] for side in sides)
    yield "replies_ended", Sample(range(len(questions))).hits("replies that end", *ended)
