"""Finds the text that opens every one of some prompts, such as a system message or examples. It is read only once."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

LEAST_SHARED_TOKENS = 64  # fewer are not worth a pass of their own


def shared_opening(prompts: Iterable[Sequence[int]]) -> Sequence[int]:
    """Return the tokens that all the prompts begin with, short of any prompt's last token."""
    return os.path.commonprefix([list(prompt[:-1]) for prompt in prompts]) or []  # noqa: RUF071
