"""Finds wrong classes and swapped pairs by cross-validation: each row is judged by a classifier that never saw it.

Rows that share a prompt stay in one fold. The SVM's scores become probabilities by temperature scaling, so a classifier
that has learnt nothing gives every answer the same probability and doubts no row.
"""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import xxhash
from numpy.typing import NDArray
from scipy import optimize, sparse, special
from sklearn.exceptions import ConvergenceWarning

from recipes.data.correction_list import SWAP
from recipes.evaluate.text_classifier import linear_model, tfidf_features
from recipes.suspects.findings import CheckResult, Finding, quoted
from recipes.suspects.rows import DataRow, normalised
from recipes.suspects.texts import distinctive_parts, vectorized
from recipes.terminal.progress import report_progress

WRONG_CLASS = "wrong class"
SWAPPED_PAIR = "swapped pair"

_FOLDS = 5
_FEWEST_PROMPTS_OF_A_CLASS = 3
_MIN_SHARE_IN_CLASSES = 0.8  # of the rows, for the replies to count as classes
_MOST_CLASSES = 300  # the classifier has a weight for each class and feature
_FEWEST_PAIRS = 50
# A row is listed if its own answer gets less than this share of the probability that a blind guess would give it.
_SHARE_OF_A_GUESS = 2 / 3
_MIN_PROBABILITY_OF_OTHER_CLASS = 0.5  # to list a row whose own class is too rare to be learnt
_SCORE_OF_UNSEEN_CLASS = -1.0  # what an SVM aims to give a class that a row does not have
_LARGEST_SCALE = 30.0
_WEAK_AGREEMENT = 0.6


def classes_in(rows: Sequence[DataRow]) -> list[str]:
    """Return the replies that answer several prompts each, the commonest first. Return none if the replies are free.

    This is more lenient than training's test for classes, since the misspelt labels are what is looked for here.
    """
    prompts_by_reply = defaultdict(set)
    for row in rows:
        prompts_by_reply[row.texts.reply].add(normalised(row.texts.prompt))

    counts = Counter(row.texts.reply for row in rows)
    classes = [reply for reply in sorted(counts) if len(prompts_by_reply[reply]) >= _FEWEST_PROMPTS_OF_A_CLASS]
    rows_in_classes = sum(counts[name] for name in classes)
    if len(classes) < 2 or rows_in_classes < _MIN_SHARE_IN_CLASSES * len(rows):
        return []
    return sorted(classes, key=counts.__getitem__, reverse=True)


def find_wrong_classes(rows: Sequence[DataRow], classes: Sequence[str]) -> CheckResult:
    """Return the rows whose class a classifier finds unlikely, each with the class that it would give."""
    notes = []
    if len(classes) > _MOST_CLASSES:
        unchecked = set(classes[_MOST_CLASSES:])
        classes = classes[:_MOST_CLASSES]
        rows = [row for row in rows if row.texts.reply not in unchecked]
        notes.append(
            f"the rows of the {_MOST_CLASSES} commonest classes were checked, and not those of {len(unchecked):,} more"
        )

    numbers = {name: number for number, name in enumerate(classes)}
    labels = numpy.array([numbers.get(row.texts.reply, -1) for row in rows])
    is_in_a_class = labels >= 0
    scores = _class_scores(rows, labels, len(classes))
    scale = _fitted_scale(scores[is_in_a_class], labels[is_in_a_class])
    probabilities = special.softmax(scale * scores, axis=1)

    findings: list[Finding] = []
    for row, label, row_probabilities in zip(rows, labels, probabilities, strict=True):
        findings += _class_findings(row, label, row_probabilities, classes)

    agreement = float(numpy.mean(scores.argmax(axis=1) == labels))
    notes += _notes_on_agreement(agreement, "classes")
    return CheckResult(WRONG_CLASS, len(rows), findings, agreement, notes)


def find_swapped_pairs(rows: Sequence[DataRow]) -> CheckResult:
    """Return the pairs whose rejected reply is worded as the other pairs' chosen replies are."""
    if len({normalised(row.texts.prompt) for row in rows}) < _FEWEST_PAIRS:
        note = f"swapped pairs were not looked for, as it takes {_FEWEST_PAIRS} prompts to learn what is preferred"
        return CheckResult(SWAPPED_PAIR, 0, [], notes=[note])

    margins = _pair_margins(rows)
    scores = numpy.stack([margins, -margins], axis=1)
    scale = _fitted_scale(scores, numpy.zeros(len(rows), int))
    probabilities = special.softmax(scale * scores, axis=1)

    findings = []
    for row, (as_given, swapped) in zip(rows, probabilities, strict=True):
        doubt = _doubt(as_given, choices=2)
        if doubt >= 1:
            reason = f"{SWAPPED_PAIR}: going by the other pairs, the rejected reply is the better one ({swapped:.0%})"
            findings.append(Finding(row, doubt, reason, SWAP))

    agreement = float(numpy.mean(margins > 0))
    return CheckResult(SWAPPED_PAIR, len(rows), findings, agreement, _notes_on_agreement(agreement, "chosen replies"))


def _class_scores(rows: Sequence[DataRow], labels: NDArray[Any], class_count: int) -> NDArray[Any]:
    """Return each row's score for each class, from the other folds. A row with the label -1 is never learnt from."""
    features = vectorized(tfidf_features(), distinctive_parts([row.texts.prompt for row in rows]))
    scores = numpy.full((len(rows), class_count), _SCORE_OF_UNSEEN_CLASS)
    for is_judged in _folds(rows, labels):
        is_learnt = ~is_judged & (labels >= 0)
        if len(set(labels[is_learnt])) < 2:
            continue
        model = _fitted(features[is_learnt], labels[is_learnt])
        fold_scores = model.decision_function(features[is_judged])
        if fold_scores.ndim == 1:  # for two classes, there is only the score of the second
            fold_scores = numpy.stack([-fold_scores, fold_scores], axis=1)
        scores[numpy.ix_(is_judged, model.classes_)] = fold_scores
    return scores


def _pair_margins(rows: Sequence[DataRow]) -> NDArray[Any]:
    """Return for each pair how much better its chosen reply looks than its rejected one, going by the other folds."""
    replies = [row.texts.reply for row in rows] + [row.texts.rejected or "" for row in rows]
    features = vectorized(tfidf_features(), distinctive_parts(replies))
    differences = features[: len(rows)] - features[len(rows) :]

    margins = numpy.zeros(len(rows))
    for is_judged in _folds(rows, numpy.zeros(len(rows), int)):
        learnt = differences[~is_judged]
        is_as_given = numpy.repeat([True, False], learnt.shape[0])
        model = _fitted(sparse.vstack([learnt, -learnt]), is_as_given)
        margins[is_judged] = model.decision_function(differences[is_judged])
    return margins


def _folds(rows: Sequence[DataRow], labels: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield a mask of each fold's rows. Each class's prompts are dealt out in turn, in the order of their digests."""
    prompts = [xxhash.xxh3_64_intdigest(ascii(normalised(row.texts.prompt)).encode()) for row in rows]
    in_order = dict.fromkeys(prompt for _, prompt in sorted(zip(labels, prompts, strict=True)))
    fold_by_prompt = {prompt: place % _FOLDS for place, prompt in enumerate(in_order)}
    folds = numpy.array([fold_by_prompt[prompt] for prompt in prompts])
    for fold in numpy.unique(folds):
        report_progress("cross-validating a classifier", fold / _FOLDS)
        yield folds == fold


def _fitted(features: Any, labels: NDArray[Any]) -> Any:
    """Return a linear model in which every class weighs the same, so that a row is not doubted for being rare."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # a rough fit ranks as well
        return linear_model().set_params(class_weight="balanced").fit(features, labels)


def _fitted_scale(scores: NDArray[Any], labels: NDArray[Any]) -> float:
    """Return the factor under which the softmax of the scores best predicts the labels. Every class weighs the same."""
    weights = 1 / numpy.bincount(labels)[labels]

    def loss(scale: float) -> float:
        log_probabilities = special.log_softmax(scale * scores, axis=1)
        return -weights @ log_probabilities[numpy.arange(len(labels)), labels]

    return optimize.minimize_scalar(loss, bounds=(0, _LARGEST_SCALE), method="bounded").x


def _class_findings(row: DataRow, label: int, probabilities: NDArray[Any], classes: Sequence[str]) -> Iterator[Finding]:
    """Yield a finding if the row's class is unlikely, or is too rare to be learnt while another class is likely."""
    likeliest = classes[probabilities.argmax()]
    probability = probabilities.max()
    reason = f"{WRONG_CLASS}: the text reads like {quoted(likeliest)} ({probability:.0%}), "
    if label >= 0:
        doubt = _doubt(probabilities[label], choices=len(classes))
        reason += f"not {quoted(row.texts.reply)} ({probabilities[label]:.1%})"
    else:
        doubt = probability / _MIN_PROBABILITY_OF_OTHER_CLASS
        reason += f"and hardly any other row has {quoted(row.texts.reply)}"

    # A long reply among labels is more likely a row of another kind than a misspelt label.
    is_like_a_label = label >= 0 or len(row.texts.reply) <= 2 * max(map(len, classes))
    if doubt >= 1 and row.texts.can_be_replaced and is_like_a_label:
        yield Finding(row, float(doubt), reason, likeliest)
    elif doubt >= 1:
        yield Finding(row, float(doubt), reason)


def _doubt(probability: float, choices: int) -> float:
    """Return how many times less likely an answer is than it must be to pass."""
    return float(_SHARE_OF_A_GUESS / (choices * max(probability, 1e-12)))


def _notes_on_agreement(agreement: float, answers: str) -> list[str]:
    """Return a note if the classifier is so often wrong that its findings say little."""
    if agreement >= _WEAK_AGREEMENT:
        return []
    return [
        f"words predict only {agreement:.0%} of the {answers}, so many wrong rows will be missed, "
        "and listed ones may be right"
    ]
