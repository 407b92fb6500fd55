"""Means over micro-batches and ranks, in which each micro-batch counts for what it held."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from recipes.distributed.group import from_all_ranks


class Total(NamedTuple):
    sum: float  # of each mean times its weight
    weight: float


class WeightedMeans:
    """Running weighted means of metrics, by name."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._weights: defaultdict[str, float] = defaultdict(float)

    def add(self, means: Mapping[str, float], weights: Mapping[str, int]) -> None:
        """Add one micro-batch's means. A metric that has no weight of its own gets that of "loss"."""
        for name, mean in means.items():
            weight = weights.get(name, weights["loss"])
            if weight:
                self._sums[name] += mean * weight
                self._weights[name] += weight

    def include(self, other: WeightedMeans) -> None:
        """Add all that was added to `other`."""
        for name, weight in other._weights.items():
            self._sums[name] += other._sums[name]
            self._weights[name] += weight

    def total(self, name: str) -> Total:
        """Return this rank's weighted sum of a metric, and its weight. Both are 0 if it was never added."""
        return Total(self._sums.get(name, 0.0), self._weights.get(name, 0.0))

    def settle(self) -> dict[str, float]:
        """Return the means over all ranks, and start again from nothing. All ranks must call this together."""
        whole = merged(from_all_ranks(self))
        self._sums.clear()
        self._weights.clear()
        return {name: total / whole._weights[name] for name, total in whole._sums.items()}


def merged(parts: Iterable[WeightedMeans]) -> WeightedMeans:
    """Return new means that hold all that was added to any of these."""
    whole = WeightedMeans()
    for part in parts:
        whole.include(part)
    return whole
