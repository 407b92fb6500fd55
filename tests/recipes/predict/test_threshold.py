"""The threshold of `min_accuracy=`, held to plain binomial sums and to simulated models whose accuracy is known."""

import itertools

import numpy
import pytest

from recipes.answers.coverage import Covered, Graded, coverage_curve
from recipes.predict.choice import Choice
from recipes.predict.threshold import RISK, highest_promise, pass_marks, pick_threshold, rows_needed

pytestmark = pytest.mark.quick


def curve_of(are_right):
    """The answers in order, the surest first."""
    return coverage_curve(Graded(1 - place / 100_000, bool(is_right)) for place, is_right in enumerate(are_right))


def test_answers_of_the_same_probability_are_covered_together():
    answers = [Graded(0.5, True), Graded(1.0, True), Graded(1.0, False), Graded(0.2, False)]
    assert coverage_curve(answers) == [Covered(1.0, 1, 1), Covered(0.5, 2, 1), Covered(0.2, 2, 2)]


@pytest.mark.parametrize(("accuracy", "rows"), [(0.8, 14), (0.9, 29), (0.95, 59), (0.99, 299)])
def test_the_fewest_rows_that_promise_are_those_of_a_plain_binomial_test(accuracy, rows):
    assert accuracy**rows < RISK < accuracy ** (rows - 1)
    assert pick_threshold(curve_of([True] * rows), accuracy).rows == rows
    assert pick_threshold(curve_of([True] * (rows - 1)), accuracy) is None


def test_over_every_series_of_answers_luck_uses_most_of_the_risk_and_no_more():
    accuracy, risk, chance = 0.6, 0.1, 0.0
    for series in itertools.product([True, False], repeat=13):
        if pick_threshold(curve_of(series), accuracy, risk):
            chance += accuracy ** sum(series) * (1 - accuracy) ** series.count(False)
    assert 0.7 * risk < chance <= risk


@pytest.mark.parametrize(
    "chance_right",
    [
        lambda probability: numpy.full_like(probability, 0.899),
        lambda probability: 0.7 + 0.3 * probability,
        lambda probability: 0.895 + 0.1 * numpy.sin(40 * probability),
        lambda probability: numpy.where(probability > 0.9, 0.6, 0.93),
    ],
    ids=["just short everywhere", "rising", "wavy", "worst where surest"],
)
def test_a_promise_is_false_no_more_often_than_the_risk(chance_right):
    random, draws, false = numpy.random.default_rng(0), 1000, 0
    for _ in range(draws):
        probabilities = random.random(200)
        are_right = random.random(200) < chance_right(probabilities)
        sure = pick_threshold(coverage_curve(map(Graded, probabilities.tolist(), are_right.tolist())), 0.9)
        if sure and chance_right(numpy.linspace(sure.threshold, 1, 2000)).mean() < 0.9:
            false += 1
    assert false / draws <= RISK + 2 * (RISK / draws) ** 0.5


def test_the_luckiest_of_many_checkpoints_keeps_its_promise_only_with_its_share_of_the_risk():
    random, draws, steps = numpy.random.default_rng(0), 400, 10
    share = Choice(steps, is_earlier_step=True, runs=1).share_of_risk
    whole = divided = 0
    for _ in range(draws):
        are_right = random.random((steps, 100)) < 0.799  # so that every promise of 80% is false
        curve = curve_of(are_right[are_right.sum(axis=1).argmax()])
        whole += bool(pick_threshold(curve, 0.8, RISK))
        divided += bool(pick_threshold(curve, 0.8, RISK * share))
    assert divided / draws < RISK < 2 * RISK < whole / draws


def test_a_wrong_label_among_the_surest_rows_does_not_end_the_search():
    sure = pick_threshold(curve_of([False] + [True] * 199 + [False] * 100), 0.95)
    assert 200 <= sure.rows < 205


def test_the_marks_of_many_rows_are_few_and_near_the_accuracy():
    marks = pass_marks(20_000, 0.9, RISK)
    assert len(marks) < 150
    assert 0.9 < marks[-1].right / (marks[-1].right + marks[-1].wrong) < 0.91


def test_as_many_rows_as_are_asked_for_give_the_promise_if_they_fare_alike():
    series = [True] * 27 + [False] * 3
    needed = rows_needed(curve_of(series), 0.95, RISK)
    assert pick_threshold(curve_of(series), 0.95) is None
    assert pick_threshold(curve_of(numpy.repeat(series, needed // 30)), 0.95)
    assert highest_promise(curve_of(series), RISK) == 0.85
    assert rows_needed(curve_of([False, True] * 50), 0.95, RISK) is None
