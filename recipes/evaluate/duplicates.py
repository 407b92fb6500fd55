"""Held-out rows that a training row nearly repeats. Their scores show what was memorised."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

_NEARLY, _FEWEST = 0.8, 6  # of a row's trigrams
_COMMON_SHARE, _COMMON_ROWS = 0.1, 5
_MOST_TOKENS = 1_000_000  # of the training rows, which takes about a second
_LEAST_TOKENS = 500  # that a row counts for if it gives none

_Trigram = tuple[int, int, int]


def near_duplicates(held_out: Sequence[Sequence[int]], train: Iterable[Sequence[int]]) -> tuple[list[int], int]:
    """Their positions, and how many training rows were looked at. Runs of tokens that many rows have do not count."""
    own = list(map(_trigrams, held_out))
    wanted, met, tokens = set().union(*own), list[set[_Trigram]](), 0
    for row in train:
        met.append(_trigrams(row) & wanted)
        if (tokens := tokens + (len(row) or _LEAST_TOKENS)) > _MOST_TOKENS:
            break
    rows_with = defaultdict(list)
    for index, trigrams in enumerate(met):
        for trigram in trigrams:
            rows_with[trigram].append(index)
    most, found = max(_COMMON_ROWS, _COMMON_SHARE * len(met)), []
    for position, trigrams in enumerate(own):
        telling = [rows for trigram in trigrams if len(rows := rows_with[trigram]) <= most]
        shared = max(Counter(itertools.chain(*telling)).values(), default=0)
        found += [position] * (len(telling) >= _FEWEST and shared >= _NEARLY * len(telling))
    return found, len(met)


def _trigrams(ids: Sequence[int]) -> set[_Trigram]:
    return set(zip(ids, ids[1:], ids[2:], strict=False))
