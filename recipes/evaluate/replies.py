"""Grades two models' replies against the references, by the figures that fit those references."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from recipes.core.errors import RunError
from recipes.evaluate.intervals import Comparison
from recipes.evaluate.tasks.answers import grade_exact_match, grade_final_numbers, have_short_references
from recipes.evaluate.tasks.calls import FindCalls, grade_tool_calls
from recipes.evaluate.tasks.findings import Answered, Findings
from recipes.evaluate.tasks.labels import grade_labels
from recipes.evaluate.tasks.objects import grade_json
from recipes.evaluate.tasks.user_metric import Metric, grade_by_user_metric


@dataclass
class Grades:
    """The findings of every way of grading, joined."""

    metrics: dict[str, Comparison] = field(default_factory=dict)
    is_right: dict[int, bool] = field(default_factory=dict)  # the tuned model's reply, by position, if that is known
    details: dict[str, Any] = field(default_factory=dict)
    not_shown: list[str] = field(default_factory=list)  # figures that the JSON always has, and that say nothing here
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    have_short_references: bool = False  # so that a reply in other words is wrong

    @property
    def labels(self) -> list[str]:
        """The labels of the task, if its references are a closed set."""
        if "labels" not in self.details:
            return []
        return list(self.details["labels"]["each"])

    def add(self, findings: Findings) -> None:
        """Add more findings. Whether a reply is right is decided by the first findings that can tell."""
        self.metrics |= findings.metrics
        self.is_right = findings.is_right | self.is_right
        self.details |= findings.details
        self.notes += findings.notes


def grade_replies(
    answers: Sequence[Answered],
    classes: Sequence[str],
    find_base_calls: FindCalls,
    find_tuned_calls: FindCalls,
    user_metrics: Mapping[str, Metric],
) -> Grades:
    """Grade the replies by the user's metrics, by the kind of task that the references show, and by exact match.

    `classes` are the run's closed set of labels, if it has one. A user's metric that fails adds to `errors`.
    """
    grades = Grades()
    if not answers:
        return grades

    known_classes = frozenset(classes)
    final_answers = [answer.without_thoughts(known_classes) for answer in answers]
    of_task = grade_tool_calls(answers, find_base_calls, find_tuned_calls)
    if of_task is None:
        of_task = _grade_by_kind_of_reference(final_answers, classes)
    exact_match = grade_exact_match(final_answers)

    of_user_metrics = []
    for name, metric in user_metrics.items():
        try:
            of_user_metrics.append(grade_by_user_metric(answers, name, metric))
        except RunError as error:
            grades.errors.append(str(error))

    for findings in reversed(of_user_metrics):
        grades.add(findings)
    if of_task:
        grades.add(of_task)
    grades.add(exact_match)

    grades.have_short_references = have_short_references(final_answers)
    if "accuracy" in grades.metrics:  # which is the same figure
        grades.not_shown.append("exact_match")
    return grades


def _grade_by_kind_of_reference(answers: Sequence[Answered], classes: Sequence[str]) -> Findings | None:
    """Grade the replies as JSON, as labels or as numbers, whichever first fits the references. None if none does."""
    findings = grade_json(answers)
    if findings is None:
        findings = grade_labels(answers, classes)
    if findings is None:
        findings = grade_final_numbers(answers)
    return findings
