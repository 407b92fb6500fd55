"""A run's training rows as prompts with their replies, for the baselines to learn from."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from recipes.answers.thoughts import split_thought
from recipes.core.rows import RowKind
from recipes.core.run import PreparedData
from recipes.data.holdout import scramble
from recipes.evaluate.questions import Question, questions_of
from recipes.images.references import IMAGE_REFS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MOST_ROWS = 20_000
_MOST_TOKENS = 2_000_000
_ROWS_READ_TOGETHER = 1000


class Example(NamedTuple):
    """One of a training row's replies, with all that comes before it."""

    prompt: Sequence[int]
    answer: str  # the reply without any thought


@dataclass(frozen=True)
class Examples:
    """Training rows in a shuffled order, which is the same every time."""

    rows: list[Example]  # each row's last reply
    first_turns: list[Example]  # each row's first reply, which can be shown as one turn of a chat
    are_all: bool  # or else a limit left some out


def training_examples(data: PreparedData, kind: RowKind, stops: Sequence[int], most_rows: int = MOST_ROWS) -> Examples:
    """Return the training rows that have a prompt, a good and whole reply, and no image.

    They are read in file order, since the training set may be packed or repeat a source. Of much data, a sample is
    read: about `most_rows` rows, and no more than about two million tokens.
    """
    import numpy

    held_out = {tuple(kind.prompt(row)) for row in data.held_out or ()}
    mean_length = sum(length * rows for length, rows in data.lengths.items()) / sum(data.lengths.values())
    wanted = min(most_rows + len(held_out), math.ceil(_MOST_TOKENS / min(mean_length, data.max_length)))
    positions = scramble(numpy.arange(len(data.in_file_order)), seed=0).argsort()[:wanted]

    examples = []
    first_turns = []
    for first in range(0, len(positions), _ROWS_READ_TOGETHER):
        sequences = []
        for row in data.in_file_order.select(positions[first : first + _ROWS_READ_TOGETHER]).to_list():
            is_held_out = tuple(kind.prompt(row)) in held_out
            if kind.shows_a_good_reply(row) and not (is_held_out or row.get(IMAGE_REFS)):
                sequences.append(kind.sequences(row)[0])
        for questions in questions_of(sequences, data.tokenizer, stops):
            if questions and questions[-1].reference.has_ended:
                examples.append(_example_of(questions[-1]))
                first_turns.append(_example_of(questions[0]))
    return Examples(examples, first_turns, are_all=wanted >= len(data.in_file_order))


def _example_of(question: Question) -> Example:
    return Example(question.prompt, split_thought(question.reference.text).answer.strip())


@dataclass(frozen=True)
class Frame:
    """The tokens that a chat template and a system prompt put before and after every message."""

    opening: tuple[int, ...]
    closing: tuple[int, ...]

    @classmethod
    def shared_by(cls, prompts: Sequence[Sequence[int]]) -> Frame:
        """Return the tokens with which all these prompts begin, and those with which they all end."""
        opening = _shared_opening(prompts)
        closing = _shared_opening([prompt[len(opening) :][::-1] for prompt in prompts])[::-1]
        return cls(opening, closing)

    def opens(self, ids: Sequence[int]) -> bool:
        """Return whether these tokens begin with the whole opening."""
        return tuple(ids[: len(self.opening)]) == self.opening

    def message_in(self, prompt: Sequence[int], tokenizer: PreTrainedTokenizerBase) -> str:
        """Return a prompt's text without as much of the frame as the prompt has."""
        inside = prompt[len(_shared_opening([prompt, self.opening])) :]
        end = len(inside) - len(_shared_opening([inside[::-1], self.closing[::-1]]))
        return tokenizer.decode(list(inside[:end]), skip_special_tokens=True).strip()


def _shared_opening(sequences: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Return the tokens with which all of these sequences begin."""
    return tuple(os.path.commonprefix([list(sequence) for sequence in sequences]))  # noqa: RUF071
