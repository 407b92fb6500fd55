"""Means over micro-batches and ranks, in which each micro-batch counts for what it held."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from recipes.distributed.group import from_all_ranks


class WeightedMeans:
    def __init__(self) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._weights: defaultdict[str, float] = defaultdict(float)

    def add(self, means: Mapping[str, float], weights: Mapping[str, int]) -> None:
        """Add one micro-batch's means. One without a weight of its own has the loss's."""
        for name, mean in means.items():
            if weight := weights.get(name, weights["loss"]):
                self._sums[name] += mean * weight
                self._weights[name] += weight

    def include(self, other: WeightedMeans) -> None:
        for name, weight in other._weights.items():
            self._sums[name] += other._sums[name]
            self._weights[name] += weight

    def total(self, name: str) -> tuple[float, float]:
        """This rank's sum and weight."""
        return self._sums.get(name, 0.0), self._weights.get(name, 0.0)

    def settle(self) -> dict[str, float]:
        """The means over all ranks since the last call. All ranks must call this together."""
        ranks = from_all_ranks((self._sums, self._weights))
        names = dict.fromkeys(name for sums, _ in ranks for name in sums)
        means = {
            name: sum(sums[name] for sums, _ in ranks) / sum(weights[name] for _, weights in ranks) for name in names
        }
        self._sums.clear()
        self._weights.clear()
        return means


def merged(parts: Iterable[WeightedMeans]) -> WeightedMeans:
    whole = WeightedMeans()
    for part in parts:
        whole.include(part)
    return whole
