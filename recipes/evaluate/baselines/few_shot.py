"""Prompts for the base model that tell it the labels or the format, and show it training rows as earlier turns."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from recipes.core.rows import Row
from recipes.core.run import NO_LOSS
from recipes.data.examples import BrokenRow, Chat, Message
from recipes.evaluate.baselines.examples import Example, Frame
from recipes.evaluate.baselines.simple import NoBaseline
from recipes.evaluate.questions import Question
from recipes.images.references import PromptIds
from recipes.inference.prompting import Prompter
from recipes.inference.responder import Responder

_SHOTS = 4
_MOST_SHOTS_OF_LABELS = 24  # each with another label
_MOST_TOKENS = 1536  # of the instruction and the examples together
_MOST_CANDIDATES = 500
_STAND_IN_MESSAGES = ("A", "Z")  # prompts with these differ only where the message is


@dataclass(frozen=True)
class FewShot:
    """Puts examples between a prompt's system message and its first question."""

    frame: Frame  # of the run's own prompts
    opening: tuple[int, ...]  # takes the place of the frame's opening
    shots: int
    has_instruction: bool
    max_positions: int | None

    @classmethod
    def of(
        cls, examples: Sequence[Example], responder: Responder, labels: Collection[str], max_positions: int | None
    ) -> FewShot:
        """Choose as many of the examples as fit. `labels` are those of the task, if it has a closed set."""
        tokenizer = responder.prompter.tokenizer
        # The examples' messages have the words of `dataset.prompt` already.
        prompter = Prompter(tokenizer, replace(responder.prompter.rules, template=None))
        budget = min(_MOST_TOKENS, (max_positions or 2 * _MOST_TOKENS) // 2)
        frame = _frame_after([], prompter)

        instruction = _instruction(labels, responder)
        if len(tokenizer.encode(instruction)) > budget // 2:
            instruction = ""

        turns: list[Message] = []
        opening = frame.opening
        most_shots = _MOST_SHOTS_OF_LABELS if labels else _SHOTS
        for example in _candidates(examples, frame, budget // 2):
            message = frame.message_in(example.prompt, tokenizer)
            if not turns:
                message = instruction + message
            turn = [{"role": "user", "content": message}, {"role": "assistant", "content": example.answer}]
            longer_opening = _frame_after(turns + turn, prompter).opening
            if len(longer_opening) - len(frame.opening) <= budget:
                turns += turn
                opening = longer_opening
            if len(turns) == 2 * most_shots:
                break

        if opening == frame.opening:
            raise NoBaseline(
                "no training row is short enough to show, and free of a system message or tools of its own"
            )
        return cls(frame, opening, len(turns) // 2, bool(instruction), max_positions)

    def fits(self, ids: Sequence[int], new_tokens: int = 0) -> bool:
        """Return whether the examples can go into these tokens, and leave the model room for `new_tokens` more."""
        length = len(self.opening) + len(ids) - len(self.frame.opening) + new_tokens
        return self.frame.opens(ids) and length <= (self.max_positions or length)

    def in_question(self, question: Question) -> Question:
        """Return the question with the examples in its prompt."""
        ids = (*self.opening, *question.prompt[len(self.frame.opening) :])
        return replace(question, prompt=PromptIds(ids, question.prompt.images))

    def in_sequence(self, sequence: Row) -> Row:
        """Return the sequence with the examples in it, which carry no loss."""
        start = len(self.frame.opening)
        return {
            **sequence,
            "input_ids": [*self.opening, *sequence["input_ids"][start:]],
            "labels": [NO_LOSS] * len(self.opening) + list(sequence["labels"][start:]),
        }


def _instruction(labels: Collection[str], responder: Responder) -> str:
    """Return the words that go before the first example: the schema or the labels, if the task has either."""
    if responder.schema is not None:
        return f"Answer each message with JSON that fits this schema: {json.dumps(responder.schema)}\n\n"
    if labels:
        return f"Answer each message with one of these labels, and nothing else: {', '.join(labels)}\n\n"
    return ""


def _candidates(examples: Sequence[Example], frame: Frame, most_tokens: int) -> Iterator[Example]:
    """Yield some of the examples that have the usual frame and a short prompt, and no answer twice."""
    answers = set()
    for example in examples[:_MOST_CANDIDATES]:
        is_short = len(example.prompt) - len(frame.opening) <= most_tokens
        if is_short and frame.opens(example.prompt) and example.answer not in answers:
            answers.add(example.answer)
            yield example


def _frame_after(turns: list[Message], prompter: Prompter) -> Frame:
    """Return the frame of a user's message that follows these turns."""
    try:
        chats = [Chat([*turns, {"role": "user", "content": message}]) for message in _STAND_IN_MESSAGES]
        return Frame.shared_by([prompter.ids(chat) for chat in chats])
    except BrokenRow:
        raise NoBaseline("the chat template takes no earlier turns") from None
