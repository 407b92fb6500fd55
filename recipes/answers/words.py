"""What counts as a word of a text, and how many of their words two texts do not share."""

from __future__ import annotations

import re
from collections import Counter

# Thai, kana and Chinese characters are written without spaces, so each counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# `\w` lacks the vowel signs of the Indic scripts.
WORD = rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[\u0900-\u0dff])+"
_WORD_OR_MARK = re.compile(rf"{WORD}|\S")


def change_between(before: str, after: str) -> float:
    """Return the share of two texts' words and marks that they do not have in common, in any order: 0 up to 1."""
    of_before = Counter(_WORD_OR_MARK.findall(before))
    of_after = Counter(_WORD_OR_MARK.findall(after))
    total = of_before.total() + of_after.total()
    if not total:
        return 0.0
    return 1 - 2 * (of_before & of_after).total() / total
