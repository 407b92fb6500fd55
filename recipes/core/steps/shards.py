"""What a sharded layout must do for the trainer to save, load and recover as it does in any other."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor, nn


class Shards(Protocol):
    """A layout's plugin sets `trainer.shards` to one of these. All ranks call its methods together."""

    def gather(self, parameter: nn.Parameter) -> Tensor:
        """The whole of a parameter, in the precision in which it is trained."""

    def assign(self, parameter: nn.Parameter, whole: Tensor) -> None:
        """Set this rank's part of a parameter."""


class Lockstep(Protocol):
    """For a layout whose ranks talk during a pass. Without one as `trainer.lockstep`, lack of memory ends its run."""

    def passes(self, count: int, *, trains: bool) -> AbstractContextManager[None]:
        """Around a step's passes."""

    def knows_pass(self, *, trains: bool) -> bool:
        """Whether it has seen a whole pass of this kind, and so could catch up in another."""

    def catch_up(self) -> None:
        """On a rank whose passes failed: let the others finish theirs."""

    def start_over(self) -> bool:
        """On every rank: put the weights back in their shards. Returns whether a further pass can run."""
