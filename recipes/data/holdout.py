"""Chooses the held-out rows."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Literal

_AUTO_SHARE = 0.05
_AUTO_MOST = 500


def held_out_prompts(prompts: Sequence[bytes], share: float | Literal["auto"], seed: int) -> set[bytes]:
    """The prompts to hold out, given each row's. Rows that share a prompt stay together, so that none leaks."""
    sizes = Counter(prompts)
    if share == 0 or len(sizes) < 2:
        return set()
    wanted = min(_AUTO_MOST, round(_AUTO_SHARE * len(prompts))) if share == "auto" else round(share * len(prompts))
    room = min(wanted, len(prompts) - 1)
    shuffled = sorted(sizes, key=lambda prompt: hashlib.sha256(b"%d %b" % (seed, prompt)).digest())
    held = set()
    for prompt in shuffled:
        if sizes[prompt] <= room:
            held.add(prompt)
            room -= sizes[prompt]
    return held or {min(shuffled, key=sizes.__getitem__)}
