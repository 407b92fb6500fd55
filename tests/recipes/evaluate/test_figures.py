import numpy
import pytest

from recipes.evaluate.intervals import Sample

pytestmark = pytest.mark.quick


def test_intervals_equal_the_textbooks():
    mean = Sample(range(5)).mean([1, 2, 3, 4, 5])  # t is 2.776 for four degrees
    assert (mean.low, mean.high) == pytest.approx((1.037, 4.963), abs=2e-3)
    hits = Sample(range(10)).compare_hits("", [0] * 10, [1] * 8 + [0] * 2)  # Wilson's
    assert (hits.base.high, hits.tuned.low, hits.tuned.high) == pytest.approx((0.2775, 0.4902, 0.9433), abs=1e-4)


@pytest.mark.parametrize("rows", [3, 10, 100])
def test_noise_is_seldom_read_as_a_change_even_with_repeated_prompts(rows):
    random, verdicts = numpy.random.default_rng(0), []
    for _ in range(400):
        tokens, prompts = random.integers(1, 50, rows).repeat(4), numpy.arange(rows).repeat(4).tolist()
        losses = (random.normal(size=rows).repeat(4) * tokens**0.5 for _ in range(2))
        hits = (random.integers(0, 2, rows).repeat(4).tolist() for _ in range(2))
        compared = (
            Sample(prompts, tokens.tolist()).compare_means("", *losses, better=-1),
            Sample(prompts).compare_hits("", *hits),
        )
        verdicts.append([one.verdict != "within noise" for one in compared])
    assert numpy.mean(verdicts, axis=0).max() < 0.09


def test_a_small_gain_on_every_row_shows_although_the_rows_differ_widely():
    base = numpy.linspace(1, 9, 20)
    compared = Sample(range(20)).compare_means("", base, base * 0.99, better=-1)
    assert compared.verdict == "better"
    assert compared.tuned.high > compared.base.value
