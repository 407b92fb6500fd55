"""The layers of a hybrid model that mix tokens by a recurrence or a convolution, rather than by attention."""

from __future__ import annotations

from typing import TYPE_CHECKING

from recipes.models.towers import decoder_of

if TYPE_CHECKING:
    from torch import nn


def mixers_of(model: nn.Module) -> list[nn.Module]:
    """Return the decoder's linear attention, state-space and short convolution layers.

    They are recognised by the convolution along the sequence that each of them has.
    """
    from torch import nn

    mixers = []
    for module in decoder_of(model).modules():
        if any(isinstance(child, nn.Conv1d) for child in module.children()):
            mixers.append(module)
    return mixers


def is_mamba(module: nn.Module) -> bool:
    """Return whether the module is a Mamba layer, by the names of its state-space parameters."""
    return hasattr(module, "A_log") and hasattr(module, "D")
