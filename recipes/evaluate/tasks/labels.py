"""A closed set of labels: accuracy, macro F1, each label's precision and recall, and the confusion matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, TypeAlias

import numpy
from numpy.typing import NDArray

from recipes.answers.comparing import are_quantities
from recipes.evaluate.intervals import Comparison, Estimate, Sample
from recipes.evaluate.tasks.findings import MOSTLY, Answered, Findings, compare_hits

_MOST_WORDS = 5  # of a label
_ROWS_PER_LABEL = 3  # at least, on average
_LARGEST_MATRIX = 256  # labels. Its size grows with their square
_RESAMPLES = 1000
# The bootstrap adds four made-up rows. These say on which of them each model is right.
_BASE_IS_RIGHT = (True, True, False, False)
_TUNED_IS_RIGHT = (True, False, True, False)

# The number of each row's label. The number after the last label's stands for a text that is no label.
Labels: TypeAlias = NDArray[Any]


def grade_labels(answers: Sequence[Answered], classes: Sequence[str]) -> Findings | None:
    """Grade each reply as a label, or return None if the references are no closed set of labels.

    `classes` are the run's own labels, if it has any. A reply counts as a label only if it has no other words.
    """
    references = [_single_spaced(answer.reference) for answer in answers]
    names = _find_label_names(references, [_single_spaced(name) for name in classes])
    if not names:
        return None

    numbers = {name: number for number, name in enumerate(names)}
    label_count = len(names)
    true = numpy.array([numbers.get(reference, label_count) for reference in references])
    base = numpy.array([numbers.get(_single_spaced(answer.base), label_count) for answer in answers])
    tuned = numpy.array([numbers.get(_single_spaced(answer.tuned), label_count) for answer in answers])

    tuned_is_right = (tuned == true).tolist()
    metrics = {
        "accuracy": compare_hits("accuracy", (base == true).tolist(), tuned_is_right),
        "macro_f1": _compare_macro_f1(true, base, tuned, label_count),
    }

    by_label = {name: _precision_and_recall(number, true, base, tuned) for name, number in numbers.items()}
    confusion = {}
    if label_count <= _LARGEST_MATRIX:
        confusion["base"] = _confusion_matrix(true, base, label_count)
        confusion["tuned"] = _confusion_matrix(true, tuned, label_count)
    details = {"labels": {"each": by_label, "confusion": confusion}}
    return Findings(metrics, dict(enumerate(tuned_is_right)), details)


def _find_label_names(references: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Return the sorted labels of the task, or an empty list if it has none.

    If most references are among the run's `classes`, the labels are both together. Otherwise the references must be a
    few short texts that each come up often, and not quantities.
    """
    distinct = set(references)
    known = set(classes)
    if sum(reference in known for reference in references) >= MOSTLY * len(references):
        return sorted(distinct | known)
    if len(distinct) > 2 and are_quantities(distinct):
        return []

    are_few = 1 < len(distinct) <= len(references) / _ROWS_PER_LABEL
    if are_few and all(len(text.split()) <= _MOST_WORDS for text in distinct):
        return sorted(distinct)
    return []


def _confusion_matrix(true: Labels, predicted: Labels, label_count: int) -> list[list[int]]:
    """Return the counts of rows by true label and then by predicted one. The last column is for replies of no label."""
    columns = label_count + 1
    counts = numpy.bincount(true * columns + predicted, minlength=label_count * columns)
    return counts.reshape(label_count, -1).tolist()


def _precision_and_recall(label: int, true: Labels, base: Labels, tuned: Labels) -> dict[str, Any]:
    """Return one label's part of the JSON: its number of rows, and each model's precision and recall."""
    precision = {}
    recall = {}
    for model, predicted in (("base", base), ("tuned", tuned)):
        precision[model] = _share_right(true[predicted == label] == label)
        recall[model] = _share_right(predicted[true == label] == label)
    return {"rows": int((true == label).sum()), "precision": precision, "recall": recall}


def _share_right(are_right: NDArray[Any]) -> dict[str, float | None]:
    """Return the share of true values with Wilson's interval, as JSON. Without any values, each number is None."""
    if len(are_right) == 0:
        return {"value": None, "low": None, "high": None}
    return asdict(Sample(range(len(are_right))).wilson(are_right.astype(int).tolist()))


def _macro_f1(true: Labels, predicted: Labels, label_count: int) -> float:
    """Return the mean F1 of the labels that some reference has."""
    right_counts = numpy.bincount(true[true == predicted], minlength=label_count + 1)
    true_counts = numpy.bincount(true, minlength=label_count + 1)
    predicted_counts = numpy.bincount(predicted, minlength=label_count + 1)
    occurs = true_counts > 0
    return float((2 * right_counts[occurs] / (true_counts + predicted_counts)[occurs]).mean())


def _compare_macro_f1(true: Labels, base: Labels, tuned: Labels, label_count: int) -> Comparison:
    """Compare two models' macro F1, with intervals from a bootstrap over the rows.

    Each resample may also draw four made-up rows, so that a few rows that are all right are no certainty.
    """
    random = numpy.random.default_rng(0)
    base_resamples = numpy.empty(_RESAMPLES)
    tuned_resamples = numpy.empty(_RESAMPLES)
    for resample in range(_RESAMPLES):
        made_up = random.choice(true, len(_BASE_IS_RIGHT))
        all_true = numpy.append(true, made_up)
        all_base = numpy.append(base, numpy.where(_BASE_IS_RIGHT, made_up, label_count))
        all_tuned = numpy.append(tuned, numpy.where(_TUNED_IS_RIGHT, made_up, label_count))
        rows = random.integers(0, len(all_true), len(all_true))
        base_resamples[resample] = _macro_f1(all_true[rows], all_base[rows], label_count)
        tuned_resamples[resample] = _macro_f1(all_true[rows], all_tuned[rows], label_count)

    base_f1 = _macro_f1(true, base, label_count)
    tuned_f1 = _macro_f1(true, tuned, label_count)
    return Comparison.of(
        "macro F1",
        "share",
        len(true),
        base=_bootstrap_estimate(base_f1, base_resamples),
        tuned=_bootstrap_estimate(tuned_f1, tuned_resamples),
        change=_bootstrap_estimate(tuned_f1 - base_f1, tuned_resamples - base_resamples),
    )


def _bootstrap_estimate(value: float, resamples: NDArray[Any]) -> Estimate:
    """Return a value with the middle 95% of its resamples as its interval, widened to hold the value itself."""
    low, high = numpy.percentile(resamples, [2.5, 97.5]).tolist()
    return Estimate(value, min(low, value), max(high, value))


def _single_spaced(text: str) -> str:
    return " ".join(text.split())
