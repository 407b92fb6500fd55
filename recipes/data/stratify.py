"""Chooses held-out rows that cover every class and keep the data's mix of classes, and says where they do not.

As in `holdout.py`, rows that share a prompt form a group, which is held out whole or not at all.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from numpy.typing import NDArray

from recipes.core.defaults import LARGEST_HELD_OUT_SHARE
from recipes.data.batch_tokenizer import class_digest
from recipes.data.examples import Remark, Remarks
from recipes.data.holdout import AUTO_MAX_ROWS, among, first_groups_that_fit, scramble

# A rare class needs a whole row, which is more than its share. "auto" holds out more rows until the surplus of all
# rare classes is at most this part of them, which is then also the most by which it can move an accuracy.
_TOLERATED_SURPLUS = 0.05
_SURPLUS_TO_MENTION = 0.1
_AUTO_MAX_ROWS_PER_CLASS = 2  # counts only where it allows more than `AUTO_MAX_ROWS`
_MAX_CLASSES_NAMED = 5


@dataclass(frozen=True)
class RowClasses:
    """The names of the classes, and each row's class as an index into them."""

    names: Sequence[str]
    of_rows: NDArray[Any]

    @classmethod
    def from_digests(cls, names: Sequence[str], digests: NDArray[Any]) -> RowClasses:
        """Look up the digest of each row's class among those of the `names`."""
        known = numpy.array([class_digest(name) for name in names], numpy.uint64)
        order = known.argsort().astype(numpy.int32)
        return cls(names, order[known.searchsorted(digests, sorter=order)])

    def counts(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Return how many of these rows each class has. They are given as indices or as a mask."""
        return numpy.bincount(self.of_rows[rows], minlength=len(self.names))


class StratifiedSampler:
    """Draws groups of rows from every class in proportion to its size, and leaves each class a group to train on."""

    def __init__(self, prompts: NDArray[Any], classes: NDArray[Any], seed: int) -> None:
        """`prompts` has the digest of each row's prompt, and `classes` the index of its class."""
        self._seed = seed
        self._row_keys = scramble(prompts, seed)
        # The groups are numbered in the order of their keys, which is a seeded shuffle.
        self._keys, first_rows, self._sizes = numpy.unique(self._row_keys, return_index=True, return_counts=True)
        self._group_classes = classes[first_rows]
        self._class_sizes = numpy.bincount(classes)

        # A group's rows may differ in their class, so these two choices are made among rows.
        row_groups = self._keys.searchsorted(self._row_keys)
        by_size = self._sizes[row_groups] * len(self._keys) + row_groups
        self._is_spare = numpy.ones(len(self._keys), bool)
        self._is_spare[row_groups[_least_of_each_class(-by_size, classes)]] = False
        spare_rows = numpy.flatnonzero(self._is_spare[row_groups])
        covering_rows = spare_rows[_least_of_each_class(by_size[spare_rows], classes[spare_rows])]
        self._covering_groups = numpy.unique(row_groups[covering_rows])  # the smallest spare group of each class
        self._covered_classes = numpy.unique(classes[covering_rows])

    def auto_count(self, usual: int) -> int:
        """Return the fewest rows, from `usual` on, that cover the classes with little surplus, or else the most."""
        total = len(self._row_keys)
        affordable = max(AUTO_MAX_ROWS, _AUTO_MAX_ROWS_PER_CLASS * len(self._covered_classes))
        most = min(affordable, int(LARGEST_HELD_OUT_SHARE * total), self._spare_rows)
        shares = self._class_sizes[self._covered_classes] / total

        def is_enough(count: int) -> bool:
            surplus = numpy.maximum(0, 1 - count * shares).sum()
            return count >= self._rows_to_cover and surplus <= _TOLERATED_SURPLUS * count

        return usual + bisect.bisect_left(range(usual, most), True, key=is_enough)

    def draw(self, count: int) -> NDArray[Any] | None:
        """Return a mask of up to `count` rows, or None if the classes cannot spare that many or no group fits.

        Each class first gives one group, if `count` allows that for all. The rest follows the sizes of the classes.
        """
        if count > self._spare_rows:
            return None
        comes_first = numpy.zeros(len(self._keys), bool)
        if count >= self._rows_to_cover:
            comes_first[self._covering_groups] = True

        order = numpy.lexsort((self._places_in_classes(comes_first), ~comes_first))
        order = order[self._is_spare[order]]
        held_keys = first_groups_that_fit(self._keys[order], self._sizes[order], count)
        if len(held_keys) == 0:
            return None
        return among(self._row_keys, held_keys)

    @property
    def _spare_rows(self) -> int:
        return int(self._sizes[self._is_spare].sum())

    @property
    def _rows_to_cover(self) -> int:
        return int(self._sizes[self._covering_groups].sum())

    def _places_in_classes(self, comes_first: NDArray[Any]) -> NDArray[Any]:
        """Return how far into its class each group lies, from 0 to 1. The groups below 0.1 are a tenth of each class.

        This is systematic sampling. A seeded offset for each class rounds its number of rows up or down without bias.
        """
        order = numpy.lexsort((~comes_first, self._group_classes))
        classes = self._group_classes[order]
        sizes = self._sizes[order]
        rows_before = sizes.cumsum() - sizes
        rows_before -= rows_before[classes.searchsorted(classes)]  # those of earlier classes
        offsets = scramble(numpy.arange(len(self._class_sizes)), self._seed) / 2.0**64

        places = numpy.empty(len(order))
        places[order] = (rows_before + offsets[classes] * sizes) / self._class_sizes[classes]
        return places


def remarks_on_coverage(classes: RowClasses, held_indices: NDArray[Any], train_indices: NDArray[Any]) -> Remarks:
    """Name the classes that have no held-out row, and those that have no training row."""
    held = classes.counts(held_indices)
    trained = classes.counts(train_indices)
    remarks = Remarks()
    if not held.all():
        fix = "To score them, hold out more rows, or give rows of them in dataset.eval_path."
        remarks.append(Remark(f"no held-out row has {_some_classes(classes.names, held == 0)}. {fix}"))
    is_never_learnt = (held > 0) & (trained == 0)
    if is_never_learnt.any():
        lacking = _some_classes(classes.names, is_never_learnt)
        warning = f"no training row has {lacking}. Add rows of them, or they cannot be learnt."
        remarks.append(Remark(warning, is_warning=True))
    return remarks


def remarks_on_mix(classes: RowClasses, is_held: NDArray[Any]) -> Remarks:
    """Say so if covering the rare classes has given them much more than their share of the held-out rows."""
    held = classes.counts(is_held)
    shares = numpy.bincount(classes.of_rows, minlength=len(held)) / len(is_held)
    is_rare = shares * held.sum() < 1
    if not held.any() or not is_rare.any():
        return Remarks()

    held_share = held[is_rare].sum() / held.sum()
    true_share = shares[is_rare].sum()
    if held_share - true_share <= _SURPLUS_TO_MENTION:
        return Remarks()
    note = (
        f"rare classes have {held_share:.0%} of the held-out rows and {true_share:.0%} of all rows, so they count for "
        "more in the held-out scores. dataset.stratify=false draws the rows whatever their class."
    )
    return [Remark(note)]


def _least_of_each_class(values: NDArray[Any], classes: NDArray[Any]) -> NDArray[Any]:
    """Return a mask of the rows whose value is the least in their class."""
    least = numpy.full(classes.max(initial=0) + 1, numpy.iinfo(values.dtype).max)
    numpy.minimum.at(least, classes, values)
    return values == least[classes]


def _some_classes(names: Sequence[str], is_meant: NDArray[Any]) -> str:
    """Return words such as `2 of the 12 classes: 'lost card', 'refund'`, which name the first few."""
    meant = numpy.flatnonzero(is_meant)
    listed = ", ".join(repr(names[index]) for index in meant[:_MAX_CLASSES_NAMED])
    if len(meant) > _MAX_CLASSES_NAMED:
        listed += f" and {len(meant) - _MAX_CLASSES_NAMED:,} more"
    return f"{len(meant):,} of the {len(names):,} classes: {listed}"
