"""What each way of grading replies takes, and what it returns."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recipes.answers.thoughts import split_thought
from recipes.evaluate.intervals import Comparison, Sample

MOSTLY = 0.8  # of the references must be of a kind for its figures to fit


class Answered(NamedTuple):
    """A prompt with its reference and both models' replies, as text."""

    origin: str  # of its row, such as "rows.csv, line 3"
    prompt: str
    reference: str
    base: str
    tuned: str

    def without_thoughts(self, classes: Collection[str]) -> Answered:
        """Return a copy in which the reference and both replies are only their answers, without any reasoning.

        The reference, and a reply that is one of the `classes`, are answers even after a prompt that opens a thought.
        """

        def answer_in(reply: str) -> str:
            if reply in classes:
                return reply
            return split_thought(reply, self.prompt).answer

        reference = split_thought(self.reference).answer
        return Answered(self.origin, self.prompt, reference, answer_in(self.base), answer_in(self.tuned))


@dataclass(frozen=True)
class Findings:
    """What one way of grading found."""

    metrics: dict[str, Comparison]
    is_right: dict[int, bool]  # the tuned model's reply, by position, where the task can tell
    details: dict[str, Any] = field(default_factory=dict)  # further keys of the command's JSON
    notes: Sequence[str] = ()


def compare_hits(label: str, base: Sequence[bool], tuned: Sequence[bool]) -> Comparison:
    """Compare how often each model was right, from whether it was right on each of some different prompts."""
    return Sample(range(len(base))).compare_hits(label, base, tuned)
