"""When a preference run's ranking of replies says nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_LEAST_NATS = 0.2
_USUAL_BETA = 0.1
NO_GAIN = "the margins are near zero, so the model prefers neither reply and the ranking is no gain"


def is_near_zero(margin: float, settings: Mapping[str, Any]) -> bool:
    """Return whether a reward margin is too small to change what the model writes. `settings` are `train.*`.

    The least step in the right direction ranks most pairs as labelled, so the accuracy cannot tell. A margin is beta
    times a difference in nats, and it must also be large enough to show in the loss.
    """
    beta = min(settings.get("beta") or _USUAL_BETA, _USUAL_BETA)
    return abs(margin) < _LEAST_NATS * beta
