"""The report's chart of accuracy against coverage."""

import json
import re

import pytest

from recipes.report.writing import write_report
from tests.support.classifiers import write_classifier_evaluation
from tests.support.folders import write_run

pytestmark = pytest.mark.quick


def charted_points(answers):
    folder = write_run("run")
    write_classifier_evaluation(folder, answers)
    write_report(folder)
    chart = re.search(r"data-chart='(\{.*?)'", (folder / "report.html").read_text())
    return chart and json.loads(chart[1])["curves"][0]["points"]


def test_each_point_is_the_accuracy_of_the_surest_rows():
    answers = [(0.6, False)] * 2 + [(0.99, True)] * 5 + [(0.8, True), (0.8, False), (0.7, True), (0.9, None)]
    assert charted_points(answers) == [[0.5, 1.0], [0.7, 0.8571], [0.8, 0.875], [1.0, 0.7]]


def test_many_rows_are_drawn_with_few_points():
    points = charted_points([(1 - number / 4000, number < 3000) for number in range(4000)])
    assert (len(points), points[-1]) == (500, [1.0, 0.75])


@pytest.mark.parametrize("answers", [[(None, True)] * 30, [(0.9, True)] * 9], ids=["no probabilities", "few rows"])
def test_there_is_no_chart_without_enough_probabilities(answers):
    assert charted_points(answers) is None
