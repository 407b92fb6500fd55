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
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from recipes.system.transfer import to_device

_WORTH_SHARING = 8  # tokens; fewer would not repay gathering the keys
_ALIKE = 2 / 3  # the shortest row of a group, against its longest
_MOST_PADDED = 4  # a band's rows times its longest, against the tokens of the whole batch
ROW_MARKS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class Band(NamedTuple):
    """Rows that follow each other. Their edges count from the first of them."""

    query_lengths: list[int]
    key_lengths: list[int]
    query_edges: torch.Tensor
    key_edges: torch.Tensor


class Varlen:
    def __init__(self, input_ids: torch.Tensor, starts: torch.Tensor, is_real: torch.Tensor, *, shares: bool) -> None:
        """All three are on the host, in the batch's shape. `starts` marks the first token of each row."""
        tokens = input_ids[is_real].tolist()
        edges = [*starts[is_real].nonzero()[:, 0].tolist(), len(tokens)]
        rows = [(tokens[start:end], start) for start, end in itertools.pairwise(edges)]
        ids: list[int] = []
        positions: list[int] = []
        keys: list[int] = []
        queries: list[int] = []  # each token's own place among the keys
        places = [0] * len(tokens)
        self.query_lengths: list[int] = []
        self.key_lengths: list[int] = []
        own: list[int] = []
        for row, start, shared in _with_shared_lengths(rows) if shares else ((*row, 0) for row in rows):
            places[start : start + len(row)] = own = [*own[:shared], *range(len(ids), len(ids) + len(row) - shared)]
            if shared < len(row):
                ids += row[shared:]
                positions += range(shared, len(row))
                queries += range(len(keys) + shared, len(keys) + len(row))
                keys += own
                self.query_lengths.append(len(row) - shared)
                self.key_lengths.append(len(row))

        tokens_of_keys, copies = torch.tensor(keys).sort(stable=True)
        self._tensors = {
            "input_ids": torch.tensor([ids]),
            "position_ids": torch.tensor([positions]),
            "query_edges": _edges(self.query_lengths),
            "key_edges": _edges(self.key_lengths),
            "keys": torch.tensor(keys),
            "queries": torch.tensor(queries),
            "rows_of_keys": torch.repeat_interleave(torch.tensor(self.key_lengths)).int()[None],
            # The keys that are copies of each token, one token after another, and where each token's begin.
            "copies": copies,
            "copy_starts": torch.searchsorted(tokens_of_keys, torch.arange(len(ids))),
        }
        self._copies: dict[tuple[str, torch.device], torch.Tensor] = {}
        self._groups: dict[torch.device, tuple[list[torch.Tensor], torch.Tensor]] = {}
        self._bands: dict[torch.device, list[Band]] = {}
        # For each token of the batch, its place in the joined sequence.
        self.places = torch.zeros_like(input_ids).masked_scatter_(is_real, torch.tensor(places))
        self.size, self.is_shared = len(ids), len(keys) > len(ids)

    def on(self, device: torch.device, name: str) -> torch.Tensor:
        """Copied once to each device, of which a split model has several."""
        if (name, device) not in self._copies:
            self._copies[name, device] = to_device(self._tensors[name], device)
        return self._copies[name, device]

    def marks(self, device: torch.device) -> dict[str, Any]:
        """How transformers' own attention and recurrent layers are told where whole rows begin."""
        edges, longest = self.on(device, "key_edges"), max(self.key_lengths)
        return dict(zip(ROW_MARKS, (edges, edges, longest, longest, self.on(device, "rows_of_keys")), strict=True))

    def in_groups(self, device: torch.device, *, at_once: bool) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Padded batches of whole rows, as places in the joined sequence; and where each token is in all of them."""
        if device not in self._groups:
            groups: list[list[torch.Tensor]] = []
            rows = torch.arange(sum(self.key_lengths)).split(self.key_lengths)
            for row in sorted(rows, key=len, reverse=True):
                if not groups or (len(row) < _ALIKE * len(groups[-1][0]) and not at_once):
                    groups.append([])
                groups[-1].append(row)
            padded = [pad_sequence(group, batch_first=True, padding_value=-1) for group in groups]
            all_of_them = torch.cat([group.flatten() for group in padded])
            places = all_of_them.argsort()[-sum(self.key_lengths) :][self._tensors["queries"]]
            tokens = [to_device(self._tensors["keys"][group], device) for group in padded]
            self._groups[device] = tokens, to_device(places, device)
        return self._groups[device]

    def in_bands(self, device: torch.device) -> list[Band]:
        """Cut the rows for a kernel whose memory goes by their number times the longest. Most batches stay whole."""
        if device not in self._bands:
            starts, longest = [0], 0
            for row, length in enumerate(self.query_lengths):
                longest = max(longest, length)
                if (row + 1 - starts[-1]) * longest > _MOST_PADDED * self.size:
                    starts.append(row)
                    longest = length
            self._bands[device] = []
            for start, end in itertools.pairwise([*starts, len(self.query_lengths)]):
                lengths = self.query_lengths[start:end], self.key_lengths[start:end]
                self._bands[device].append(Band(*lengths, *(to_device(_edges(one), device) for one in lengths)))
        return self._bands[device]


def _edges(lengths: Sequence[int]) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def _with_shared_lengths(rows: Sequence[tuple[list[int], int]]) -> Iterator[tuple[list[int], int, int]]:
    before: list[int] = []
    for row, start in sorted(rows):
        shared = len(os.path.commonprefix([before, row]))  # noqa: RUF071
        yield row, start, shared if shared >= _WORTH_SHARING else 0
        before = row
