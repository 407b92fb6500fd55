"""A closed set of labels: accuracy, macro F1, each label's precision and recall, and the confusion matrix."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy
from numpy.typing import NDArray

from recipes.answers.comparing import are_quantities
from recipes.evaluate.intervals import Comparison, Estimate, Sample
from recipes.evaluate.tasks.findings import MOSTLY, Answered, Findings, hits

_MOST_WORDS, _ROWS_A_LABEL = 5, 3
_LARGEST_MATRIX = 256  # labels. Its size grows with their square
_RESAMPLES = 1000
_DOUBTS = numpy.array([[True, True, False, False], [True, False, True, False]])  # whether each side is right


def of_labels(answers: Sequence[Answered], classes: Sequence[str]) -> Findings | None:
    """A reply is a label only if it is nothing else."""
    texts = [[_spaced(getattr(one, side)) for one in answers] for side in ("reference", "base", "tuned")]
    names = _closed_set(texts[0], list(map(_spaced, classes)))
    if not names:
        return None
    numbers = {name: number for number, name in enumerate(names)}
    true, *sides = (numpy.array([numbers.get(text, len(names)) for text in side]) for side in texts)
    right = list(zip(*((said == true).tolist() for said in sides), strict=True))
    by_side = dict(zip(("base", "tuned"), sides, strict=True))
    details = {"each": {name: _of_one(number, true, by_side) for name, number in numbers.items()}, "confusion": {}}
    if len(names) <= _LARGEST_MATRIX:
        details["confusion"] = {side: _confusion(true, said, len(names)).tolist() for side, said in by_side.items()}
    metrics = {"accuracy": hits("accuracy", right), "macro_f1": _compared_f1(true, numpy.stack(sides), len(names))}
    return Findings(metrics, {at: tuned for at, (_, tuned) in enumerate(right)}, {"labels": details})


def _closed_set(references: Sequence[str], classes: Sequence[str]) -> list[str]:
    """The run's own, if these rows have them; or else a few short references that each come up often."""
    met = set(references)
    if sum(map(set(classes).__contains__, references)) >= MOSTLY * len(references):
        return sorted(met | set(classes))
    are_few = 1 < len(met) <= len(references) / _ROWS_A_LABEL
    if len(met) > 2 and are_quantities(met):
        return []
    return sorted(met) if are_few and all(len(text.split()) <= _MOST_WORDS for text in met) else []


def _confusion(true: NDArray[Any], said: NDArray[Any], labels: int) -> NDArray[Any]:
    """A row for each reference, and a column for each reply. The last is for replies that are no label."""
    return numpy.bincount(true * (labels + 1) + said, minlength=labels * (labels + 1)).reshape(labels, -1)


def _of_one(label: int, true: NDArray[Any], by_side: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    return {
        "rows": int((true == label).sum()),
        "precision": {side: _share(true[said == label] == label) for side, said in by_side.items()},
        "recall": {side: _share(said[true == label] == label) for side, said in by_side.items()},
    }


def _share(are_right: NDArray[Any]) -> dict[str, float | None]:
    if not len(are_right):
        return dict.fromkeys(("value", "low", "high"))
    return asdict(Sample(range(len(are_right))).wilson(are_right.astype(int).tolist()))


def _macro_f1(true: NDArray[Any], said: NDArray[Any], labels: int) -> float:
    """Over the labels that some reference has."""
    right, due, given = (numpy.bincount(one, minlength=labels + 1) for one in (true[true == said], true, said))
    return float((2 * right[due > 0] / (due + given)[due > 0]).mean())


def _compared_f1(true: NDArray[Any], sides: NDArray[Any], labels: int) -> Comparison:
    """By a bootstrap over the rows and four made-up ones, so that a few that are all right are no certainty."""
    random, resampled = numpy.random.default_rng(0), []
    for _ in range(_RESAMPLES):
        more = random.choice(true, _DOUBTS.shape[1])
        rows = random.integers(0, len(true) + len(more), len(true) + len(more))
        every = numpy.hstack([sides, numpy.where(_DOUBTS, more, labels)])
        resampled.append([_macro_f1(numpy.append(true, more)[rows], said[rows], labels) for said in every])
    base, tuned = (_macro_f1(true, said, labels) for said in sides)
    of_base, of_tuned = numpy.array(resampled).T
    estimates = map(_percentiles, (base, tuned, tuned - base), (of_base, of_tuned, of_tuned - of_base))
    return Comparison.of("macro F1", "share", len(true), *estimates)


def _percentiles(value: float, resampled: NDArray[Any]) -> Estimate:
    low, high = numpy.percentile(resampled, [2.5, 97.5]).tolist()
    return Estimate(value, min(low, value), max(high, value))


def _spaced(text: str) -> str:
    return " ".join(text.split())
