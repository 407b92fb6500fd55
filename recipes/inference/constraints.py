"""Limits which tokens a reply may have, one token after another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from recipes.system.transfer import to_device


class Constraint(Protocol):
    """Follows one reply, and says which tokens may come next. It allows a stop token once the reply is complete."""

    def restrict(self, scores: Tensor) -> None:
        """Set the score of each token that may not come next to minus infinity. `scores` is one row, on any device."""

    def advance(self, token: int) -> None:
        """Add the token that was chosen to the reply."""


class OneOfReplies:
    """Holds a reply to one of several lists of tokens, each of which ends with a stop token."""

    def __init__(self, replies: Iterable[Sequence[int]]) -> None:
        self._remainders = list(replies)  # what is left of each reply that begins with the tokens so far
        self._stop = self._remainders[0][-1]

    def restrict(self, scores: Tensor) -> None:
        """Set the score of each token that continues none of the replies to minus infinity."""
        next_tokens = {remainder[0] for remainder in self._remainders if remainder}
        is_forbidden = torch.ones(scores.shape[-1], dtype=torch.bool)
        is_forbidden[list(next_tokens or {self._stop})] = False
        scores.masked_fill_(to_device(is_forbidden, scores.device), -torch.inf)

    def advance(self, token: int) -> None:
        """Keep the replies that continue with the token that was chosen."""
        self._remainders = [remainder[1:] for remainder in self._remainders if remainder and remainder[0] == token]
