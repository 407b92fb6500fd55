"""How often a reply is the reference's: to the letter, or in its final number."""

from __future__ import annotations

from collections.abc import Sequence

from recipes.answers.comparing import final_answers_match, is_exact_match
from recipes.answers.final_answer import ends_on_an_answer
from recipes.evaluate.tasks.findings import MOSTLY, Answered, Findings, compare_hits

_FEW_WORDS = 5


def grade_final_numbers(answers: Sequence[Answered]) -> Findings | None:
    """Grade each reply by whether its final number is the reference's. Return None unless most references have one."""
    numeric = {position: answer for position, answer in enumerate(answers) if ends_on_an_answer(answer.reference)}
    if len(numeric) < MOSTLY * len(answers):
        return None

    base = []
    tuned = []
    for answer in numeric.values():
        base.append(bool(final_answers_match(answer.base, answer.reference)))
        tuned.append(bool(final_answers_match(answer.tuned, answer.reference)))

    notes = []
    others = len(answers) - len(numeric)
    if others:
        notes.append(f"the final-number match leaves out the references that are no number: {others:,} of them")
    metrics = {"final_number_match": compare_hits("final-number match", base, tuned)}
    return Findings(metrics, is_right=dict(zip(numeric, tuned, strict=True)), notes=notes)


def grade_exact_match(answers: Sequence[Answered]) -> Findings:
    """Grade each reply by whether it is the reference.

    A reply is called wrong only if most references are short, since a long one can well be put in other words.
    """
    base = [is_exact_match(answer.base, answer.reference) for answer in answers]
    tuned = [is_exact_match(answer.tuned, answer.reference) for answer in answers]

    are_mostly_short = have_short_references(answers)
    is_right = {position: matches for position, matches in enumerate(tuned) if matches or are_mostly_short}
    return Findings({"exact_match": compare_hits("exact match", base, tuned)}, is_right)


def have_short_references(answers: Sequence[Answered]) -> bool:
    """Return whether most references have only a few words."""
    short_references = sum(len(answer.reference.split()) <= _FEW_WORDS for answer in answers)
    return short_references >= MOSTLY * len(answers)
