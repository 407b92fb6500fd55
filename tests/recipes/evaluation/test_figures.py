from decimal import Decimal

import numpy
import pytest

from recipes.core.answers import ends_in_a_number, final_number
from recipes.evaluation.intervals import Sample

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("48/2 = <<48/2=24>>24 clips\n#### 72", "72"),
        ("#### 1,080", "1080"),
        ("#### -3\nQuestion: what is 5 and 6?\n#### 11", "-3"),
        ("#### Step one\nIt takes 4 or so, and then 9.", "9"),
        ("So it is \\boxed{12}, in 3 steps", "12"),
        ("She pays $18.00.", "18"),
        ("a loss of -$5", "-5"),
        ("pages 10-12", "12"),
        ("1,2,3", "3"),
        ("about .5", "0.5"),
        ("none", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == (number and Decimal(number))


def test_a_number_inside_prose_is_no_answer():
    assert ends_in_a_number("It takes 12 hours.")
    assert not ends_in_a_number("In 1969 they went to the moon.")


def test_intervals_equal_the_textbooks():
    mean = Sample(range(5)).mean([1, 2, 3, 4, 5])  # t is 2.776 for four degrees
    assert (mean.low, mean.high) == pytest.approx((1.037, 4.963), abs=2e-3)
    hits = Sample(range(10)).hits("", [0] * 10, [1] * 8 + [0] * 2)  # Wilson's
    assert (hits.base.high, hits.tuned.low, hits.tuned.high) == pytest.approx((0.2775, 0.4902, 0.9433), abs=1e-4)


@pytest.mark.parametrize("rows", [3, 10, 100])
def test_noise_is_seldom_read_as_a_change_even_with_repeated_prompts(rows):
    random, verdicts = numpy.random.default_rng(0), []
    for _ in range(400):
        tokens, prompts = random.integers(1, 50, rows).repeat(4), numpy.arange(rows).repeat(4).tolist()
        losses = (random.normal(size=rows).repeat(4) * tokens**0.5 for _ in range(2))
        hits = (random.integers(0, 2, rows).repeat(4).tolist() for _ in range(2))
        compared = Sample(prompts, tokens.tolist()).numbers("", *losses, better=-1), Sample(prompts).hits("", *hits)
        verdicts.append([one.verdict != "within noise" for one in compared])
    assert numpy.mean(verdicts, axis=0).max() < 0.09


def test_a_small_gain_on_every_row_shows_although_the_rows_differ_widely():
    base = numpy.linspace(1, 9, 20)
    compared = Sample(range(20)).numbers("", base, base * 0.99, better=-1)
    assert compared.verdict == "better"
    assert compared.tuned.high > compared.base.value
