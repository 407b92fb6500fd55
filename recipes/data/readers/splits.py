"""Knows splits by their names, so that test rows are not trained on."""

from __future__ import annotations

import re
from collections.abc import Sequence

HELD_OUT_SPLITS = ("val", "dev", "test", "eval")
ALL_SPLITS = "all"  # as `dataset.split`


def mentions(name: str, splits: Sequence[str]) -> bool:
    """Whether a name such as `data/validation-0001.parquet` has one of these splits as a word."""
    words = "|".join(map(re.escape, splits))
    return bool(re.search(rf"(?<![a-z])({words})(ing|id|idation|uation)?(?![a-z])", name, re.IGNORECASE))


def is_a_split(name: str) -> bool:
    return mentions(name, ("train", *HELD_OUT_SPLITS))


def is_other_split(name: str, split: str, *, held_out: bool) -> bool:
    wanted = HELD_OUT_SPLITS if held_out else (split,)
    return is_a_split(name) and not mentions(name, wanted) and wanted != (ALL_SPLITS,)
