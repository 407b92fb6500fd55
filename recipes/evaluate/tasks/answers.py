"""How often a reply is the reference's: to the letter, or in its final number."""

from __future__ import annotations

from collections.abc import Sequence

from recipes.answers.comparing import has_final_answer_of, is_exact
from recipes.answers.final_answer import ends_on_an_answer
from recipes.evaluate.tasks.findings import MOSTLY, Answered, Findings, hits

_FEW_WORDS = 5


def of_numbers(answers: Sequence[Answered]) -> Findings | None:
    numeric = {at: one for at, one in enumerate(answers) if ends_on_an_answer(one.reference)}
    if len(numeric) < MOSTLY * len(answers):
        return None
    right = {at: _matches(one) for at, one in numeric.items()}
    notes = []
    others = len(answers) - len(numeric)
    if others:
        notes.append(f"the final-number match leaves out the references that are no number: {others:,} of them")
    match = hits("final-number match", list(right.values()))
    return Findings({"final_number_match": match}, {at: tuned for at, (_, tuned) in right.items()}, notes=notes)


def _matches(one: Answered) -> tuple[bool, bool]:
    base, tuned = (bool(has_final_answer_of(reply, one.reference)) for reply in (one.base, one.tuned))
    return base, tuned


def of_texts(answers: Sequence[Answered]) -> Findings:
    """A reply that is worded otherwise than a long reference may well be right."""
    right = [(is_exact(one.base, one.reference), is_exact(one.tuned, one.reference)) for one in answers]
    are_short = sum(len(one.reference.split()) <= _FEW_WORDS for one in answers) >= MOSTLY * len(answers)
    is_right = {at: tuned for at, (_, tuned) in enumerate(right) if tuned or are_short}
    return Findings({"exact_match": hits("exact match", right)}, is_right)
