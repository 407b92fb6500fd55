"""A `Dataset` as a table and the numbers of its rows, which `datasets` keeps to itself."""

from __future__ import annotations

import copy
from typing import Any

import numpy
import pyarrow
from datasets import Dataset
from datasets.table import InMemoryTable
from numpy.typing import NDArray


def selected(dataset: Dataset, rows: NDArray[Any], fingerprint: str) -> Dataset:
    """`Dataset.select` would go through the numbers one by one in Python."""
    indices = InMemoryTable(pyarrow.table({"indices": rows.astype(numpy.uint64)}))
    return Dataset(dataset.data, dataset.info, indices_table=indices, fingerprint=fingerprint)


def row_numbers(dataset: Dataset) -> NDArray[Any] | None:
    """Those that were `selected`, or None if it is its whole table."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy()


def unchangeable(dataset: Dataset) -> Dataset:
    """Of TRL's trainers only SFT's can be told that its rows are ready. The others would tokenize them again."""
    same = copy.copy(dataset)
    same.__class__ = _Unchangeable
    return same


class _Unchangeable(Dataset):
    def map(self, *_: Any, **__: Any) -> Dataset:
        return self

    filter = map
