"""Chooses the rows to hold out, from the digests of their prompts.

Rows that share a prompt form a group, and a group is held out whole or not at all, so that no prompt leaks.
"""

from __future__ import annotations

from typing import Any, Literal

import numpy
from numpy.typing import NDArray

from recipes.core.defaults import LARGEST_HELD_OUT_SHARE

_AUTO_SHARE = 0.05
AUTO_MAX_ROWS = 500


def choose_held_out(
    prompts: NDArray[Any], share: float | Literal["auto"], seed: int, min_rows: int = 0
) -> NDArray[Any]:
    """Return a mask of the rows to hold out, given the digest of each row's prompt.

    Groups of rows that share a prompt are taken in a seeded order, up to `share` of the rows. If no group is small
    enough, the smallest is taken even so, unless `share` is "auto" and that group is too large a part of the data.
    `min_rows` counts only under "auto".
    """
    total = len(prompts)
    sort_keys = scramble(prompts, seed)
    groups, sizes = numpy.unique(sort_keys, return_counts=True)
    if share == 0 or len(groups) < 2:
        return numpy.zeros(total, bool)

    held_groups = first_groups_that_fit(groups, sizes, wanted_count(total, share, min_rows))
    if len(held_groups) == 0 and (share != "auto" or sizes.min() <= LARGEST_HELD_OUT_SHARE * total):
        held_groups = groups[[sizes.argmin()]]
    return among(sort_keys, held_groups)


def replace_seen_rows(prompts: NDArray[Any], is_held: NDArray[Any], is_seen: NDArray[Any], seed: int) -> NDArray[Any]:
    """Return the mask `is_held`, with unseen rows in place of the rows that an earlier stage was trained on."""
    sort_keys = scramble(prompts, seed)
    is_unseen = ~is_seen
    stays_held = is_held & is_unseen
    wanted = count_among_unseen(is_held, is_seen) - stays_held.sum()
    groups, sizes = numpy.unique(sort_keys[is_unseen & ~stays_held], return_counts=True)
    return stays_held | among(sort_keys, first_groups_that_fit(groups, sizes, wanted))


def count_among_unseen(is_held: NDArray[Any], is_seen: NDArray[Any]) -> int:
    """Return how many unseen rows to hold out: as many as planned, but only half, as they are what is new to learn."""
    return int(min(is_held.sum(), (~is_seen).sum() // 2))


def among(values: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
    """Return a mask of the `values` that are in `others`, as `numpy.isin` does, but in a fraction of its memory."""
    if len(others) == 0:
        return numpy.zeros(len(values), bool)
    others = numpy.sort(others)
    return others.take(others.searchsorted(values), mode="clip") == values


def scramble(values: NDArray[Any], seed: int) -> NDArray[Any]:
    """Map each integer to a pseudo-random one, one to one. Sorting by the result shuffles the values.

    This is SplitMix64's mixing function. Unlike NumPy's generators, it gives the same numbers in every version.
    """
    values = values.astype(numpy.uint64)
    values += numpy.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values ^= values >> numpy.uint64(shift)
        values *= numpy.uint64(factor)
    return values


def wanted_count(rows: int, share: float | Literal["auto"], min_rows: int) -> int:
    """Return how many rows to hold out. "auto" takes 5% up to 500, and at least `min_rows` if they can be spared."""
    if share != "auto":
        return min(round(share * rows), rows - 1)
    usual = min(AUTO_MAX_ROWS, round(_AUTO_SHARE * rows))
    can_spare = int(LARGEST_HELD_OUT_SHARE * rows)
    return max(usual, min(min_rows, can_spare))


def first_groups_that_fit(groups: NDArray[Any], sizes: NDArray[Any], wanted: int) -> NDArray[Any]:
    """Take groups in order until they have `wanted` rows in all, skipping any group that would exceed that number."""
    chosen = []
    for group, size in zip(groups, sizes, strict=True):
        if wanted <= 0:
            break
        if size <= wanted:
            chosen.append(group)
            wanted -= size
    return numpy.array(chosen, numpy.uint64)
