"""What each kind of task takes, and what it gives."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recipes.answers.thoughts import part_reply
from recipes.evaluate.intervals import Comparison, Sample

MOSTLY = 0.8  # of the references must be of a kind for its figures to fit


class Answered(NamedTuple):
    origin: str
    prompt: str
    reference: str
    base: str
    tuned: str

    def without_thoughts(self, classes: Collection[str]) -> Answered:
        """A reference or a class is an answer, even after a prompt that opens a thought."""
        replies = (self.base, self.tuned)
        base, tuned = (reply if reply in classes else part_reply(reply, self.prompt).answer for reply in replies)
        return Answered(self.origin, self.prompt, part_reply(self.reference).answer, base, tuned)


@dataclass(frozen=True)
class Findings:
    metrics: dict[str, Comparison]
    is_right: dict[int, bool]  # the tuned model's reply, by position, where the task can tell
    details: dict[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()


def hits(label: str, pairs: Sequence[tuple[bool, bool]]) -> Comparison:
    """From whether the base and the tuned model were right, prompt by prompt."""
    base, tuned = zip(*pairs, strict=True)
    return Sample(range(len(pairs))).hits(label, base, tuned)
