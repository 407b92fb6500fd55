"""Context parallelism: several ranks get the same micro-batch, and each computes an equal part of its tokens.

Only attention needs whole rows. Before it the ranks exchange tokens for heads, and after it heads for tokens, as in
DeepSpeed-Ulysses. At the end they add up their results, so each has the whole loss.

This is a part of the fast path, which already has the rows end to end and owns attention. So its check covers this too.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional


class ContextGroup:
    """The group of `size` ranks that share this rank's micro-batches, and the exchanges between them."""

    def __init__(self, size: int, device: torch.device) -> None:
        mesh = init_device_mesh(device.type, (dist.get_world_size() // size, size))
        self._group = mesh.get_group(1)
        self.size = size
        self.rank = mesh.get_local_rank(1)

    def own_range(self, tokens: int) -> range:
        """Return the indices that this rank computes in a sequence of so many tokens. They may reach beyond its end."""
        per_rank = math.ceil(tokens / self.size)
        return range(self.rank * per_rank, (self.rank + 1) * per_rank)

    def own_part(self, ids: Tensor) -> Tensor:
        """Return this rank's part of a batch of one sequence, which is padded with zeros so that it divides evenly."""
        missing = -ids.shape[1] % self.size
        return functional.pad(ids, (0, missing)).chunk(self.size, 1)[self.rank]

    def gather_tokens(self, query: Tensor, key: Tensor, value: Tensor, tokens: int) -> list[Tensor]:
        """Exchange this rank's tokens with all heads for all `tokens` with this rank's heads.

        The three tensors have the shape (tokens, heads, head size), and are returned in the same order.
        """
        times = self.size // math.gcd(self.size, key.shape[1])
        if times > 1:  # the key heads do not divide among the ranks
            key = repeat_heads(key, times)
            value = repeat_heads(value, times)

        gathered = []
        for states in (query, key, value):
            heads_by_rank = states.unflatten(1, (self.size, -1)).transpose(0, 1)
            gathered.append(_AllToAll.apply(heads_by_rank, self._group).flatten(0, 1)[:tokens])
        return gathered

    def gather_heads(self, attended: Tensor) -> Tensor:
        """Undo `gather_tokens`: exchange all tokens with this rank's heads for this rank's tokens with all heads."""
        missing = -len(attended) % self.size
        if missing:
            attended = functional.pad(attended, (0, 0, 0, 0, 0, missing))
        tokens_by_rank = attended.unflatten(0, (self.size, -1))
        return _AllToAll.apply(tokens_by_rank, self._group).transpose(0, 1).flatten(1, 2)

    def summed(self, values: Tensor) -> Tensor:
        """Return the sum of `values` over the ranks. Where each has zeros for the others' tokens, that merges them."""
        if values.dtype == torch.bool:
            return self.summed(values.int()).bool()
        return _AllReduce.apply(values, self._group)

    def joined(self, states: Tensor) -> Tensor:
        """Return the states of all ranks' tokens, given this rank's in the shape (1, tokens, width)."""
        per_rank = states.shape[1]
        before = self.rank * per_rank
        after = (self.size - 1 - self.rank) * per_rank
        return self.summed(functional.pad(states, (0, 0, before, after)))


def repeat_heads(states: Tensor, times: int) -> Tensor:
    """Return `states`, in the shape (tokens, heads, head size), with each head repeated so many times in a row."""
    return states[:, :, None].expand(-1, -1, times, -1).flatten(1, 2)


class _AllToAll(torch.autograd.Function):
    """Sends slice i to rank i, and puts what comes from rank i in its place. This exchange is its own inverse."""

    @staticmethod
    def forward(ctx: Any, slices: Tensor, group: Any) -> Tensor:
        ctx.group = group
        received = slices.new_empty(slices.shape)
        dist.all_to_all_single(received, slices.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


class _AllReduce(torch.autograd.Function):
    """Sums a tensor over the ranks of a group, all of which go on to compute the same loss from the sum."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.ranks = dist.get_world_size(group)
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Return the sum of all ranks' gradients. Every rank has the same gradient, so that needs no exchange."""
        return gradient * ctx.ranks, None
