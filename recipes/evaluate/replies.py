"""Sets two models' replies against the references, with the figures that fit those."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from recipes.core.errors import RunError
from recipes.evaluate.intervals import Comparison
from recipes.evaluate.tasks.answers import of_numbers, of_texts
from recipes.evaluate.tasks.calls import FindCalls, of_calls
from recipes.evaluate.tasks.findings import Answered
from recipes.evaluate.tasks.labels import of_labels
from recipes.evaluate.tasks.objects import of_objects
from recipes.evaluate.tasks.own import Metric, of_own


@dataclass
class Marks:
    metrics: dict[str, Comparison] = field(default_factory=dict)
    is_right: dict[int, bool] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    not_shown: list[str] = field(default_factory=list)  # figures that the JSON always has, and that say nothing here
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def mark(
    answers: Sequence[Answered], classes: Sequence[str], finders: Sequence[FindCalls], own: Mapping[str, Metric]
) -> Marks:
    marks = Marks()
    if not answers:
        return marks
    known = frozenset(classes)
    finals = [one.without_thoughts(known) for one in answers]
    task = of_calls(answers, *finders) or of_objects(finals) or of_labels(finals, classes) or of_numbers(finals)
    found = [*filter(None, [task]), texts := of_texts(finals)]
    for name, metric in own.items():
        try:
            found.insert(0, of_own(answers, name, metric))
        except RunError as error:
            marks.errors.append(str(error))
    for findings in found:  # the first that can tell says whether a reply is right
        marks.metrics |= findings.metrics
        marks.is_right = findings.is_right | marks.is_right
        marks.details |= findings.details
        marks.notes += findings.notes
    if "accuracy" in marks.metrics or not (texts.is_right or texts.metrics["exact_match"].base.value):
        marks.not_shown.append("exact_match")
    return marks
