"""The layers of a hybrid that mix tokens by a recurrence or a convolution, rather than by attention."""

from __future__ import annotations

from typing import TYPE_CHECKING

from recipes.models.towers import decoder_of

if TYPE_CHECKING:
    from torch import nn


def mixers_of(model: nn.Module) -> list[nn.Module]:
    """Linear attention, state-space layers and short convolutions all have a convolution along the row."""
    from torch import nn

    return [one for one in decoder_of(model).modules() if any(isinstance(part, nn.Conv1d) for part in one.children())]


def is_mamba(module: nn.Module) -> bool:
    return hasattr(module, "A_log") and hasattr(module, "D")
