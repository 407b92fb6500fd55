"""A task's own figures equal scikit-learn's, or a count by hand."""

import random

import pytest
from sklearn import metrics as sklearn

from recipes.evaluate.intervals import Sample
from recipes.evaluate.replies import grade_replies
from recipes.evaluate.tasks.findings import Answered

pytestmark = pytest.mark.quick


def no_calls(prompt, reply):
    return []


def graded(rows, classes=(), **user_metrics):
    answers = [Answered(f"line {number}", "prompt", *row) for number, row in enumerate(rows, 1)]
    return grade_replies(answers, classes, no_calls, no_calls, user_metrics)


@pytest.mark.parametrize("seed", range(3))
def test_label_figures_equal_scikit_learns(seed):
    draw, names = random.Random(seed), ["billing", "bug", "sales", "top 3"]
    true = draw.choices(names, [8, 4, 2, 1], k=90)
    sides = {
        "base": draw.choices([*names[:2], "Well, it is a bug"], k=90),
        "tuned": [label if draw.random() < 0.7 else draw.choice([*names, "BUG"]) for label in true],
    }
    grades = graded(zip(true, *sides.values(), strict=True))

    assert list(grades.metrics) == ["accuracy", "macro_f1", "exact_match"]
    assert grades.not_shown == ["exact_match"]
    assert list(grades.is_right.values()) == list(map(str.__eq__, true, sides["tuned"]))
    for side, said in sides.items():
        assert getattr(grades.metrics["accuracy"], side).value == pytest.approx(sklearn.accuracy_score(true, said))
        f1 = getattr(grades.metrics["macro_f1"], side)
        assert f1.low < f1.value == pytest.approx(sklearn.f1_score(true, said, labels=names, average="macro"))
        precision, recall, *_ = sklearn.precision_recall_fscore_support(true, said, labels=names, zero_division=0)
        each = grades.details["labels"]["each"].values()
        assert [label["precision"][side]["value"] or 0 for label in each] == pytest.approx(precision)
        assert [label["recall"][side]["value"] for label in each] == pytest.approx(recall)
        matrix = grades.details["labels"]["confusion"][side]
        assert [row[:-1] for row in matrix] == sklearn.confusion_matrix(true, said, labels=names).tolist()
        assert sum(row[-1] for row in matrix) == sum(reply not in names for reply in said)
    assert grades.metrics["macro_f1"].verdict == "better"


def test_json_figures_equal_a_count():
    due = '{"name": "Ada", "paid": true, "to": {"zip": 7}}'
    replies = [
        '{"to": {"zip": 7.0}, "paid": true, "name": "Ada"}',
        '{"name": "Ada", "paid": 1, "to": {"zip": "7"}}',
        f"```json\n{due}\n```",
        '{"name": NaN}',
        "[" * 5000,
        "{}",
    ]
    grades = graded((due, "It is 7", reply) for reply in replies)

    tuned = {name: metric.tuned.value for name, metric in grades.metrics.items()}
    assert tuned == pytest.approx(
        {"json_valid": 3 / 6, "key_accuracy": 2 / 6, "field_accuracy": 4 / 18, "exact_match": 0}
    )
    by_field = {name: field["tuned"]["value"] for name, field in grades.details["fields"].items()}
    assert by_field == pytest.approx({"name": 2 / 6, "paid": 1 / 6, "to.zip": 1 / 6})
    assert list(grades.is_right.values()) == [True, *[False] * 5]


def test_prose_is_never_called_wrong_for_its_wording():
    grades = graded([("The sky is blue because air scatters light.", "No idea.", "Air scatters blue light.")])
    assert (grades.is_right, grades.not_shown) == ({}, [])


@pytest.mark.parametrize("reference", ["yes", '{"a": 1}'])
def test_two_rows_that_agree_are_no_certainty(reference):
    grades = graded([(reference, "no", reference)] * 2, ["yes", "no"], length=lambda _, reply, __: len(reply))
    same = Sample(range(2), [3, 4]).compare_shares("", [0, 0], [3, 4])
    for metric in (*grades.metrics.values(), same):
        assert metric.verdict == "within noise"
        assert all(one.low is None or one.low < one.high for one in (metric.base, metric.tuned, metric.change))


@pytest.mark.parametrize(
    ("value", "cause"), [(lambda: 1 / 0, "ZeroDivision"), (lambda: "1", "Type"), (lambda: 1e999, "inf")]
)
def test_a_metric_that_fails_names_its_row_and_costs_no_other(value, cause):
    def broken(prompt, reply, reference):
        return value() if reply == "d" else 1

    grades = graded([("a", "b", "a"), ("c", "c", "d")], broken=broken, is_a=lambda _, reply, __: reply == "a")
    (error,) = grades.errors
    assert "the metric broken failed on the tuned model's reply to line 2" in error
    assert cause in error
    assert {name: metric.tuned.value for name, metric in grades.metrics.items()} == {"is_a": 0.5, "exact_match": 0.5}
