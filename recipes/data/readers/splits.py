"""Recognises splits by their names, so that test rows are not trained on."""

from __future__ import annotations

import re
from collections.abc import Sequence

HELD_OUT_SPLITS = ("val", "dev", "test", "eval")
ALL_SPLITS = "all"  # the value of `dataset.split` that reads every split


def mentions_split(name: str, splits: Sequence[str]) -> bool:
    """Return whether a name has one of the splits as a word. `data/validation-0001.parquet` mentions `val`."""
    words = "|".join(re.escape(split) for split in splits)
    return bool(re.search(rf"(?<![a-z])({words})(ing|id|idation|uation)?(?![a-z])", name, re.IGNORECASE))


def is_split_name(name: str) -> bool:
    """Return whether a name mentions the training split or any evaluation split."""
    return mentions_split(name, ("train", *HELD_OUT_SPLITS))


def is_unwanted_split(name: str, wanted_split: str, *, held_out: bool) -> bool:
    """Return whether `name` is a split's name, but not the wanted one. With `held_out`, any test split is wanted."""
    if not is_split_name(name):
        return False
    if held_out:
        return not mentions_split(name, HELD_OUT_SPLITS)
    return wanted_split != ALL_SPLITS and not mentions_split(name, [wanted_split])
