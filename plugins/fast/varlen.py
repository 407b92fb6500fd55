"""Lays the rows of a batch end to end, without padding, and with the tokens that open several rows only once.

A causal model gives a token the same state in every row that begins alike. So the two sides of a pair can share their
prompt, and all rows a system prompt. Sorted, each row shares the most with the one before it, and adds the rest:

    rows     P P a a     joined    P P a a b        queries   P P a a | b
             P P b       position  0 1 2 3 2        keys      P P a a | P P b
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence

import torch

from recipes.training.transfer import to_device

_WORTH_SHARING = 8  # tokens; fewer would not repay gathering the keys


class Varlen:
    def __init__(self, input_ids: torch.Tensor, starts: torch.Tensor, is_real: torch.Tensor, *, shares: bool) -> None:
        """All three are on the host, in the batch's shape. `starts` marks the first token of each row."""
        tokens = input_ids[is_real].tolist()
        edges = [*starts[is_real].nonzero()[:, 0].tolist(), len(tokens)]
        rows = [(tokens[start:end], start) for start, end in itertools.pairwise(edges)]
        ids: list[int] = []
        positions: list[int] = []
        keys: list[int] = []
        places = [0] * len(tokens)
        self.query_lengths: list[int] = []
        self.key_lengths: list[int] = []
        own: list[int] = []
        for row, start, shared in _with_shared_lengths(rows) if shares else ((*row, 0) for row in rows):
            places[start : start + len(row)] = own = [*own[:shared], *range(len(ids), len(ids) + len(row) - shared)]
            if shared < len(row):
                ids += row[shared:]
                positions += range(shared, len(row))
                keys += own
                self.query_lengths.append(len(row) - shared)
                self.key_lengths.append(len(row))

        tokens_of_keys, copies = torch.tensor(keys).sort(stable=True)
        self._tensors = {
            "input_ids": torch.tensor([ids]),
            "position_ids": torch.tensor([positions]),
            "query_edges": torch.tensor([0, *itertools.accumulate(self.query_lengths)], dtype=torch.int32),
            "key_edges": torch.tensor([0, *itertools.accumulate(self.key_lengths)], dtype=torch.int32),
            "keys": torch.tensor(keys),
            # The keys that are copies of each token, one token after another, and where each token's begin.
            "copies": copies,
            "copy_starts": torch.searchsorted(tokens_of_keys, torch.arange(len(ids))),
        }
        self._copies: dict[tuple[str, torch.device], torch.Tensor] = {}
        # For each token of the batch, its place in the joined sequence.
        self.places = torch.zeros_like(input_ids).masked_scatter_(is_real, torch.tensor(places))
        self.size, self.is_shared = len(ids), len(keys) > len(ids)

    def on(self, device: torch.device, name: str) -> torch.Tensor:
        """Copied once to each device, of which a split model has several."""
        if (name, device) not in self._copies:
            self._copies[name, device] = to_device(self._tensors[name], device)
        return self._copies[name, device]


def _with_shared_lengths(rows: Sequence[tuple[list[int], int]]) -> Iterator[tuple[list[int], int, int]]:
    before: list[int] = []
    for row, start in sorted(rows):
        shared = len(os.path.commonprefix([before, row]))  # noqa: RUF071
        yield row, start, shared if shared >= _WORTH_SHARING else 0
        before = row
