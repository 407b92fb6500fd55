"""Access to a `Dataset`'s private parts: it is an Arrow table, and the numbers of the rows selected from it."""

from __future__ import annotations

import copy
from typing import Any

import numpy
import pyarrow
from datasets import Dataset
from datasets.table import InMemoryTable
from numpy.typing import NDArray


def select_rows(dataset: Dataset, rows: NDArray[Any], fingerprint: str) -> Dataset:
    """Return a dataset of the rows with these numbers in `dataset`'s table, without copying them.

    `Dataset.select` would go through the numbers one by one in Python.
    """
    indices = InMemoryTable(pyarrow.table({"indices": rows.astype(numpy.uint64)}))
    return Dataset(dataset.data, dataset.info, indices_table=indices, fingerprint=fingerprint)


def row_numbers(dataset: Dataset) -> NDArray[Any] | None:
    """Return the numbers that the dataset's rows have in its underlying table, or None if it is that whole table."""
    if dataset._indices is None:
        return None
    return dataset._indices.column(0).to_numpy()


def unchangeable(dataset: Dataset) -> Dataset:
    """Return a shallow copy of the dataset on which `map` and `filter` do nothing.

    Of TRL's trainers, only SFT's can be told that its rows are ready. The others would tokenize them again.
    """
    shallow_copy = copy.copy(dataset)
    shallow_copy.__class__ = _Unchangeable
    return shallow_copy


class _Unchangeable(Dataset):
    """A dataset whose `map` and `filter` return it as it is."""

    def map(self, *_: Any, **__: Any) -> Dataset:
        return self

    def filter(self, *_: Any, **__: Any) -> Dataset:
        return self
