"""Where the replies are classes, the held-out rows cover them all and keep their mix."""

from collections import Counter
from pathlib import Path

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recipes.core.config import DatasetConfig
from recipes.data.held_out_share import hold_out_a_share
from recipes.data.holdout import choose_held_out
from recipes.data.stratify import RowClasses, StratifiedSampler
from recipes.run_folder.prompts import SeenPrompts
from tests.support.tiny import write_rows

pytestmark = pytest.mark.quick


def labelled(sizes):
    return [{"text": f"#{label} {n}", "label": f"c{label}"} for label, size in enumerate(sizes) for n in range(size)]


def labels_of(data, rows):
    replies = ([token for token in labels if token >= 0] for labels in rows["labels"])
    return Counter(data.tokenizer.decode(reply, skip_special_tokens=True).strip() for reply in replies)


def held_by_class(sizes, seen=(), **settings):
    """Hold out rows of classes of these sizes. Return how many each class gave, their prompts, and the remarks."""
    classes = RowClasses([f"c{label}" for label in range(len(sizes))], numpy.repeat(range(len(sizes)), sizes))
    prompts = numpy.arange(sum(sizes), dtype=numpy.uint64)
    config = DatasetConfig.model_construct(**{"eval_fraction": "auto", "seed": 0} | settings)
    remarks = []
    is_held = hold_out_a_share(prompts, classes, config, SeenPrompts(numpy.array(seen, numpy.uint64)), remarks)
    return classes.counts(is_held).tolist(), prompts[is_held], remarks


def test_every_class_is_held_out_and_trained_on(prepare):
    data = prepare(labelled([25] * 12))
    assert sorted(labels_of(data, data.held_out).values()) == [2] * 6 + [3] * 6
    assert len(labels_of(data, data.train)) == 12
    assert not any("classes" in note for note in data.notes)


def test_without_stratify_the_rows_are_drawn_as_for_free_text_and_missing_classes_are_named(prepare):
    data = prepare(labelled([25] * 12), "dataset.stratify=false", "dataset.eval_rows=15")
    prompts = numpy.concatenate([data.prompts.train, data.prompts.held_out])
    assert set(data.prompts.held_out) == set(prompts[choose_held_out(prompts, 0.05, seed=0)])

    missing = sorted(set(data.classes) - set(labels_of(data, data.held_out)))
    assert any(f"no held-out row has {len(missing)} of the 12 classes: {missing[0]!r}" in note for note in data.notes)


def test_a_class_with_one_prompt_stays_in_training_and_is_named(prepare):
    data = prepare([*labelled([30, 30]), *[{"text": "alone", "label": "rare"}] * 2])
    assert labels_of(data, data.held_out) == {"c0": 6, "c1": 6}
    assert any("no held-out row has 1 of the 3 classes: 'rare'" in note for note in data.notes)


def test_given_rows_with_a_class_that_training_lacks_are_a_warning(prepare):
    write_rows(Path("train.jsonl"), labelled([8, 8]))
    write_rows(Path("test.jsonl"), [{"text": "a", "label": "c0"}, {"text": "b", "label": "new"}])
    data = prepare(None, "dataset.path=train.jsonl", "dataset.eval_path=test.jsonl")
    assert any("no held-out row has 1 of the 3 classes: 'c1'" in note for note in data.notes)
    assert any("no training row has 1 of the 3 classes: 'new'" in warning for warning in data.warnings)


@pytest.mark.parametrize(
    ("sizes", "held"),
    [
        ([270, 30], [27, 3]),
        ([8] * 77, [1] * 77),  # 5% would be 31 rows
        ([1998, 2], [99, 1]),  # one rare class is no reason to hold out more
        ([4] * 5, [0, 1, 1, 1, 1]),  # never more than a fifth
    ],
)
def test_auto_holds_out_what_covers_the_classes_in_their_mix(sizes, held):
    counts, _, remarks = held_by_class(sizes)
    assert sorted(counts) == sorted(held)
    assert remarks == []


def test_auto_holds_out_more_so_that_many_rare_classes_do_not_outweigh_a_common_one():
    counts, _, remarks = held_by_class([700, *[5] * 60])
    assert min(counts) == 1
    assert counts[0] / sum(counts) == pytest.approx(0.7, abs=0.05)
    assert remarks == []


def test_a_number_that_the_user_gives_is_kept_and_its_bias_is_told():
    counts, _, remarks = held_by_class([700, *[5] * 60], eval_rows=70)
    assert counts == [10, *[1] * 60]
    assert "rare classes have 86% of the held-out rows and 30% of all rows" in remarks[0].text


def test_rows_too_few_for_every_class_keep_the_mix_on_average():
    common = [held_by_class([700, *[5] * 60], eval_rows=20, seed=seed)[0][0] for seed in range(200)]
    assert numpy.mean(common) == pytest.approx(14, abs=0.5)


def test_labels_that_cannot_spare_a_row_are_held_out_as_free_text_is():
    assert sum(held_by_class([1] * 100)[0]) == 20


def test_a_later_stage_covers_the_classes_with_rows_that_are_new():
    counts, prompts, _ = held_by_class([25] * 12, seen=range(0, 300, 2))
    assert (sum(counts), min(counts)) == (30, 2)
    assert all(prompts % 2 == 1)
    assert sum(held_by_class([25] * 12, seen=range(300))[0]) == 0


@settings(deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 5)), min_size=1, max_size=80), st.integers(0, 40))
def test_no_prompt_is_on_both_sides_and_no_class_leaves_training(rows, count):
    prompts, classes = numpy.array(rows).T
    is_held = StratifiedSampler(prompts, classes, seed=0).draw(count)
    if is_held is not None:
        assert 0 < is_held.sum() <= count
        assert not set(prompts[is_held]) & set(prompts[~is_held])
        assert set(classes[~is_held]) == set(classes)


def test_a_prompt_with_many_rows_does_not_crowd_out_the_other_classes():
    prompts = numpy.array([*[0] * 9, *[1] * 9, *range(2, 33)])
    classes = numpy.array([*[0] * 19, *range(1, 11), *range(1, 11), *range(1, 11)])
    for seed in range(20):
        assert set(classes[StratifiedSampler(prompts, classes, seed).draw(11)]) == set(range(11))
