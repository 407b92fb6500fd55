"""Context parallelism: several ranks get the same micro-batch, and each computes an equal part of its tokens.

Only attention needs whole rows. Before it the ranks exchange tokens for heads, and after it heads for tokens, as in
DeepSpeed-Ulysses. At the end they add up their results, so each has the whole loss.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional


class Context:
    def __init__(self, size: int, device: torch.device) -> None:
        mesh = init_device_mesh(device.type, (dist.get_world_size() // size, size))
        self._group, self.size, self.rank = mesh.get_group(1), size, mesh.get_local_rank(1)

    def own(self, tokens: int) -> range:
        """This rank's places in a sequence of so many tokens. The last ranks' may reach beyond its end."""
        each = math.ceil(tokens / self.size)
        return range(self.rank * each, (self.rank + 1) * each)

    def part_of(self, ids: Tensor) -> Tensor:
        """Of a batch of one sequence, filled up with zeros."""
        return functional.pad(ids, (0, -ids.shape[1] % self.size)).chunk(self.size, 1)[self.rank]

    def whole_rows(self, query: Tensor, key: Tensor, value: Tensor, tokens: int) -> list[Tensor]:
        """From this rank's tokens with all heads, to all tokens with this rank's heads."""
        if (times := self.size // math.gcd(self.size, key.shape[1])) > 1:  # too few to go round
            key, value = (states[:, :, None].expand(-1, -1, times, -1).flatten(1, 2) for states in (key, value))
        by_rank = (states.unflatten(1, (self.size, -1)).transpose(0, 1) for states in (query, key, value))
        return [_Exchange.apply(states, self._group).flatten(0, 1)[:tokens] for states in by_rank]

    def all_heads(self, attended: Tensor) -> Tensor:
        """The way back."""
        if missing := -len(attended) % self.size:
            attended = functional.pad(attended, (0, 0, 0, 0, 0, missing))
        return _Exchange.apply(attended.unflatten(0, (self.size, -1)), self._group).transpose(0, 1).flatten(1, 2)

    def summed(self, values: Tensor) -> Tensor:
        """Each rank has zeros in the places of the others' tokens."""
        if values.dtype == torch.bool:
            return self.summed(values.int()).bool()
        return _Sum.apply(values, self._group)

    def joined(self, states: Tensor) -> Tensor:
        """All ranks' tokens, from a batch of one sequence with this rank's."""
        before, after = self.rank * states.shape[1], (self.size - 1 - self.rank) * states.shape[1]
        return self.summed(functional.pad(states, (0, 0, before, after)))


class _Exchange(torch.autograd.Function):
    """Slice i goes to rank i, and what comes from rank i takes its place. That is its own inverse."""

    @staticmethod
    def forward(ctx: Any, slices: Tensor, group: Any) -> Tensor:
        ctx.group = group
        dist.all_to_all_single(arrived := slices.new_empty(slices.shape), slices.contiguous(), group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradient, ctx.group), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.ranks = dist.get_world_size(group)
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Every rank has the same one, so their sum needs no exchange."""
        return gradient * ctx.ranks, None
