"""How often a reply is the reference's: to the letter, or in its final number."""

from __future__ import annotations

from collections.abc import Sequence

from recipes.core.answers import ends_in_a_number, final_number, is_exact
from recipes.evaluation.tasks.findings import MOSTLY, Answered, Findings, hits

_FEW_WORDS = 5


def of_numbers(answers: Sequence[Answered]) -> Findings | None:
    numbers = {at: final_number(one.reference) for at, one in enumerate(answers) if ends_in_a_number(one.reference)}
    if len(numbers) < MOSTLY * len(answers):
        return None
    right = {
        at: (final_number(answers[at].base) == number, final_number(answers[at].tuned) == number)
        for at, number in numbers.items()
    }
    match = hits("final-number match", list(right.values()))
    return Findings({"final_number_match": match}, {at: tuned for at, (_, tuned) in right.items()})


def of_texts(answers: Sequence[Answered]) -> Findings:
    """A reply that is worded otherwise than a long reference may well be right."""
    right = [(is_exact(one.base, one.reference), is_exact(one.tuned, one.reference)) for one in answers]
    are_short = sum(len(one.reference.split()) <= _FEW_WORDS for one in answers) >= MOSTLY * len(answers)
    is_right = {at: tuned for at, (_, tuned) in enumerate(right) if tuned or are_short}
    return Findings({"exact_match": hits("exact match", right)}, is_right)
