"""Limits which tokens a reply may have, one token after another."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor


class Constraint(Protocol):
    """Follows one reply, and says which tokens may come next. It allows a stop token once the reply is complete."""

    def restrict(self, scores: Tensor) -> None:
        """Set the score of each token that may not come next to minus infinity. `scores` is one row, on any device."""

    def advance(self, token: int) -> None:
        """Add the token that was chosen to the reply."""
