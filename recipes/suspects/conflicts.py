"""Finds rows that ask the same and teach different answers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from recipes.data.correction_list import SWAP
from recipes.suspects.findings import CheckResult, Finding, quoted
from recipes.suspects.rows import DataRow, Texts, normalised

CONFLICT = "conflict"
# A prompt with more different free replies than this, and no majority, is an open one such as "Tell me a joke".
_MOST_REPLIES_IN_A_CONFLICT = 3


def find_conflicts(rows: Sequence[DataRow], *, are_classes: bool, are_marked: bool) -> CheckResult:
    """Return each row that the other rows with its prompt outvote, and every row of a conflict without a majority.

    Pairs and replies that `are_marked` good or bad may share a prompt. They conflict only if their replies are the same
    and the order or the mark is not.
    """
    groups: dict[Hashable, dict[Hashable, list[DataRow]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        question, answer = _question_and_answer(row.texts, are_marked=are_marked)
        groups[question][answer].append(row)

    findings: list[Finding] = []
    for rows_by_answer in groups.values():
        if len(rows_by_answer) > 1:
            findings += _findings_in(list(rows_by_answer.values()), are_classes=are_classes, are_marked=are_marked)
    return CheckResult(CONFLICT, len(rows), findings)


def _question_and_answer(texts: Texts, *, are_marked: bool) -> tuple[Hashable, Hashable]:
    """Return what a row asks and what it answers. Rows conflict if only their answers differ."""
    asked = (" ".join(texts.prompt.split()), texts.setting)
    if texts.rejected is not None:
        return (asked, frozenset([texts.reply, texts.rejected])), texts.reply
    if are_marked:
        return (asked, texts.reply), texts.is_good
    return asked, normalised(texts.reply)


def _findings_in(sides: list[list[DataRow]], *, are_classes: bool, are_marked: bool) -> Iterator[Finding]:
    """Yield the findings among rows with one question. Each of the `sides` has the rows that give one answer."""
    votes = Counter({number: sum(row.copies for row in side) for number, side in enumerate(sides)})
    (leader, leader_votes), (runner_up, _) = votes.most_common(2)
    total = votes.total()
    has_majority = 2 * leader_votes > total
    if not has_majority and not are_classes and len(sides) > _MOST_REPLIES_IN_A_CONFLICT:
        return

    for number, side in enumerate(sides):
        if number == leader and has_majority:
            continue
        other = sides[leader][0]
        if number == leader:
            other = sides[runner_up][0]

        for row in side:
            reason = f"{CONFLICT}: {other.origin} has {_difference(other.texts, are_marked=are_marked)}"
            if has_majority:
                reason += f", as {leader_votes:,} of these {total:,} rows do"
                suggestion = _suggestion(row.texts, other.texts, are_marked=are_marked)
                yield Finding(row, leader_votes / votes[number], reason, suggestion)
            else:
                yield Finding(row, 1.0, reason)


def _difference(other: Texts, *, are_marked: bool) -> str:
    """Say what another row has in common with a suspect, and in what it differs."""
    if other.rejected is not None:
        return "the same pair the other way round"
    if are_marked:
        return "the same prompt and reply with the opposite mark"
    return f"the same prompt with the reply {quoted(other.reply)}"


def _suggestion(own: Texts, majority: Texts, *, are_marked: bool) -> str:
    """Return the correction that makes a row agree with the majority, or "" if no correction can."""
    if own.rejected is not None:
        return SWAP
    if own.can_be_replaced and majority.can_be_replaced and not are_marked:
        return majority.reply
    return ""
