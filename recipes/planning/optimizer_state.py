"""The bytes of an optimizer's state, before it is sharded."""

from __future__ import annotations

import re
from collections.abc import Iterable

from recipes.planning.skeleton import Weight

_SCALE_BLOCK = 256
_SMALLEST_QUANTIZED_STATE = 4096
_MOMENTS = {r"sgd": 0, r"lomo|adalomo": 0, r"rmsprop|adagrad|lion": 1, r"ademamix": 3}  # the others keep Adam's two


def optimizer_bytes(trained: Iterable[Weight], optim: str) -> int:
    """For one that is not known here, this is AdamW's, which few exceed."""
    moments = next((count for pattern, count in _MOMENTS.items() if re.search(pattern, optim)), 2)
    bits = int(found[1]) if (found := re.search(r"(\d+)bit", optim)) else 32

    def one(weight: Weight) -> float:
        if optim == "adafactor":
            return 4 * (sum(weight.size // side for side in weight.shape[-2:]) if weight.shape[1:] else weight.size)
        is_quantized = bits < 32 and weight.size >= _SMALLEST_QUANTIZED_STATE and not weight.is_embedding
        return moments * weight.size * (bits / 8 + 4 / _SCALE_BLOCK if is_quantized else 4)

    return int(sum(weight.times * one(weight) for weight in trained))
