"""Lays the rows of a batch end to end, without padding, and with the tokens that open several rows only once.

A causal model gives a token the same state in every row that begins alike. So the two sides of a pair can share their
prompt, and all rows a system prompt. Sorted, each row shares the most with the one before it, and adds the rest:

    rows     P P a a     joined    P P a a b        queries   P P a a | b
             P P b       position  0 1 2 3 2        keys      P P a a | P P b

A token's "place" is its index in the joined sequence. "Edges" are the cumulative lengths of rows, starting with 0.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from recipes.system.transfer import to_device

_LEAST_SHARED_TOKENS = 8  # sharing fewer would not repay gathering the keys
_LEAST_LENGTH_RATIO = 2 / 3  # of a group's shortest row to its longest
_MOST_BAND_PADDING = 4  # a band's rows times its longest row may be this many times the tokens of the whole batch
# The arguments by which transformers' own layers are told where rows begin.
ROW_MARKS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class Band(NamedTuple):
    """Consecutive rows that go to an attention kernel in one call. Their edges count from the first of these rows."""

    query_lengths: list[int]
    key_lengths: list[int]
    query_edges: Tensor
    key_edges: Tensor


class Varlen:
    """The layout of one micro-batch's rows in the joined sequence, with the index tensors that layers need for it."""

    def __init__(self, input_ids: Tensor, starts: Tensor, is_real: Tensor, *, shares: bool) -> None:
        """Join the rows of a batch. With `shares`, rows that begin alike share those tokens.

        The three tensors are on the host, in the batch's shape. `starts` marks the first token of each row, and
        `is_real` the tokens that are not padding.
        """
        tokens = input_ids[is_real].tolist()
        row_starts = starts[is_real].nonzero()[:, 0].tolist()
        joined = _join_rows(tokens, row_starts, shares)

        self.query_lengths = joined.query_lengths
        self.key_lengths = joined.key_lengths
        self.size = len(joined.ids)
        self.is_shared = len(joined.keys) > self.size

        sorted_keys, copies = torch.tensor(joined.keys).sort(stable=True)
        self._host_tensors = {
            "input_ids": torch.tensor([joined.ids]),
            "position_ids": torch.tensor([joined.positions]),
            "query_edges": _edges(self.query_lengths),
            "key_edges": _edges(self.key_lengths),
            "keys": torch.tensor(joined.keys),
            "queries": torch.tensor(joined.queries),
            "rows_of_keys": torch.repeat_interleave(torch.tensor(self.key_lengths)).int()[None],
            # The indices of the keys that copy each token, one token after another, and where each token's begin.
            "copies": copies,
            "copy_starts": torch.searchsorted(sorted_keys, torch.arange(self.size)),
        }
        # In the batch's shape: each token's place in the joined sequence.
        self.places = torch.zeros_like(input_ids).masked_scatter_(is_real, torch.tensor(joined.places))

        self._device_tensors: dict[tuple[str, torch.device], Tensor] = {}
        self._groups: dict[torch.device, tuple[list[Tensor], Tensor]] = {}
        self._bands: dict[torch.device, list[Band]] = {}

    def on(self, device: torch.device, name: str) -> Tensor:
        """Return the layout's tensor of this name on a device. It is copied once to each of a split model's devices."""
        if (name, device) not in self._device_tensors:
            self._device_tensors[name, device] = to_device(self._host_tensors[name], device)
        return self._device_tensors[name, device]

    def row_marks(self, device: torch.device) -> dict[str, Any]:
        """Return the arguments that tell transformers' own attention and recurrent layers where whole rows begin."""
        edges = self.on(device, "key_edges")
        longest = max(self.key_lengths)
        return {
            "cu_seq_lens_q": edges,
            "cu_seq_lens_k": edges,
            "max_length_q": longest,
            "max_length_k": longest,
            "seq_idx": self.on(device, "rows_of_keys"),
        }

    def in_groups(self, device: torch.device, *, at_once: bool) -> tuple[list[Tensor], Tensor]:
        """Arrange the whole rows in padded batches of similar length, or `at_once` in a single batch.

        Return the batches, as places in the joined sequence. Also return, for each token of the joined sequence, its
        index in those batches once they are flattened and laid end to end.
        """
        if device in self._groups:
            return self._groups[device]

        key_count = sum(self.key_lengths)
        rows = torch.arange(key_count).split(self.key_lengths)
        groups = _group_by_length(rows, at_once)
        padded = [pad_sequence(group, batch_first=True, padding_value=-1) for group in groups]

        flattened = torch.cat([group.flatten() for group in padded])
        index_of_each_key = flattened.argsort()[-key_count:]  # the padding sorts first
        index_of_each_token = index_of_each_key[self._host_tensors["queries"]]
        batches = [to_device(self._host_tensors["keys"][group], device) for group in padded]
        self._groups[device] = batches, to_device(index_of_each_token, device)
        return self._groups[device]

    def in_bands(self, device: torch.device) -> list[Band]:
        """Cut the rows into bands, for a kernel whose memory goes by the number of rows times the longest of them.

        Most batches are a single band.
        """
        if device in self._bands:
            return self._bands[device]

        first_rows = [0]
        longest = 0
        for row, length in enumerate(self.query_lengths):
            longest = max(longest, length)
            rows_in_band = row + 1 - first_rows[-1]
            if rows_in_band * longest > _MOST_BAND_PADDING * self.size:
                first_rows.append(row)
                longest = length

        bands = []
        for start, end in itertools.pairwise([*first_rows, len(self.query_lengths)]):
            query_lengths = self.query_lengths[start:end]
            key_lengths = self.key_lengths[start:end]
            query_edges = to_device(_edges(query_lengths), device)
            key_edges = to_device(_edges(key_lengths), device)
            bands.append(Band(query_lengths, key_lengths, query_edges, key_edges))
        self._bands[device] = bands
        return bands


@dataclass
class _JoinedRows:
    """The joined sequence as plain lists. The module's docstring has an example."""

    places: list[int]  # for each of the batch's real tokens, its place in the joined sequence
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)  # the places of each whole row's tokens, row after row
    queries: list[int] = field(default_factory=list)  # for each token of the joined sequence, its index among `keys`
    query_lengths: list[int] = field(default_factory=list)  # how many tokens each row adds to the joined sequence
    key_lengths: list[int] = field(default_factory=list)  # each row's whole length


def _join_rows(tokens: list[int], row_starts: list[int], shares: bool) -> _JoinedRows:
    """Cut `tokens` into rows at `row_starts` and lay them end to end. With `shares`, common beginnings come once."""
    rows = [(tokens[start:end], start) for start, end in itertools.pairwise([*row_starts, len(tokens)])]
    joined = _JoinedRows(places=[0] * len(tokens))
    row_places: list[int] = []
    for row, start, shared in _with_shared_lengths(rows, shares):
        added = len(row) - shared
        size = len(joined.ids)
        row_places = [*row_places[:shared], *range(size, size + added)]  # the shared places are the previous row's
        joined.places[start : start + len(row)] = row_places
        if added == 0:  # the previous row holds all of this one
            continue

        first_key = len(joined.keys)
        joined.ids += row[shared:]
        joined.positions += range(shared, len(row))
        joined.queries += range(first_key + shared, first_key + len(row))
        joined.keys += row_places
        joined.query_lengths.append(added)
        joined.key_lengths.append(len(row))
    return joined


def _with_shared_lengths(rows: Sequence[tuple[list[int], int]], shares: bool) -> Iterator[tuple[list[int], int, int]]:
    """Yield each row's tokens, its start in the batch, and how many tokens it shares with the row yielded before it.

    With `shares` the rows come sorted, so that those that begin alike are neighbours. Otherwise they keep their order.
    """
    if not shares:
        for row, start in rows:
            yield row, start, 0
        return

    previous: list[int] = []
    for row, start in sorted(rows):
        shared = len(os.path.commonprefix([previous, row]))  # noqa: RUF071
        if shared < _LEAST_SHARED_TOKENS:
            shared = 0
        yield row, start, shared
        previous = row


def _group_by_length(rows: Sequence[Tensor], at_once: bool) -> list[list[Tensor]]:
    """Sort the rows from long to short, and cut them into groups of similar length, or `at_once` into one group."""
    groups: list[list[Tensor]] = []
    for row in sorted(rows, key=len, reverse=True):
        if groups and (at_once or len(row) >= _LEAST_LENGTH_RATIO * len(groups[-1][0])):
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups


def _edges(lengths: Sequence[int]) -> Tensor:
    """Return where rows of these lengths begin, and where the last one ends, as attention kernels take that."""
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
