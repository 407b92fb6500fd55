"""Held-out rows that a training row nearly repeats. Their scores show what was memorised."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

_SHARED_SHARE = 0.8  # of a held-out row's rare trigrams must be in one training row
_FEWEST_TRIGRAMS = 6  # that a held-out row must have to be judged
# A trigram is common if it is in more than this share of the training rows, and in more than this number of them.
_COMMON_SHARE = 0.1
_COMMON_ROWS = 5
_MOST_TOKENS = 1_000_000  # of the training rows are read, which takes about a second
_TOKENS_OF_EMPTY_ROW = 500  # what a row that gives no tokens counts for, since reading it takes time too

_Trigram = tuple[int, int, int]


def near_duplicates(held_out: Sequence[Sequence[int]], train: Iterable[Sequence[int]]) -> tuple[list[int], int]:
    """Return the positions of held-out rows that a training row nearly repeats, and how many training rows were read.

    Rows are compared by their trigrams of tokens. Trigrams that many rows have, such as a template's, do not count.
    """
    held_out_trigrams = [_trigrams(row) for row in held_out]
    rows_with, rows_read = _index_training_rows(train, set().union(*held_out_trigrams))
    most_rows = max(_COMMON_ROWS, _COMMON_SHARE * rows_read)

    duplicates = []
    for position, trigrams in enumerate(held_out_trigrams):
        rare = [trigram for trigram in trigrams if len(rows_with[trigram]) <= most_rows]
        shared_by_row = Counter(itertools.chain.from_iterable(rows_with[trigram] for trigram in rare))
        most_shared = max(shared_by_row.values(), default=0)
        if len(rare) >= _FEWEST_TRIGRAMS and most_shared >= _SHARED_SHARE * len(rare):
            duplicates.append(position)
    return duplicates, rows_read


def _index_training_rows(
    train: Iterable[Sequence[int]], wanted: set[_Trigram]
) -> tuple[defaultdict[_Trigram, list[int]], int]:
    """Return the positions of the training rows that have each wanted trigram, and how many rows were read."""
    rows_with = defaultdict(list)
    rows_read = 0
    tokens_read = 0
    for position, row in enumerate(train):
        for trigram in _trigrams(row) & wanted:
            rows_with[trigram].append(position)
        rows_read += 1
        tokens_read += len(row) or _TOKENS_OF_EMPTY_ROW
        if tokens_read > _MOST_TOKENS:
            break
    return rows_with, rows_read


def _trigrams(ids: Sequence[int]) -> set[_Trigram]:
    """Return every three tokens that follow each other in a row."""
    return set(zip(ids, ids[1:], ids[2:], strict=False))
