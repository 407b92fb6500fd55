"""Prepares texts for TF-IDF."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any

_KEPT_AT_EACH_END = 2000  # characters of a long text


def distinctive_parts(texts: Sequence[str]) -> list[str]:
    """Return the texts without the words that all begin or end with, and without the middle of a long one.

    Those words are a system prompt or a template, and would drown the few that differ.
    """
    opening = os.path.commonprefix(list(texts))  # noqa: RUF071
    reversed_ending = os.path.commonprefix([text[::-1] for text in texts])  # noqa: RUF071
    start = _length_in_whole_words(opening)
    ending = _length_in_whole_words(reversed_ending)
    return [_ends_of(text[start : len(text) - ending]) for text in texts]


def vectorized(vectorizer: Any, texts: Sequence[str]) -> Any:
    """Fit a vectorizer on the texts, and return a sparse matrix with a row for each."""
    # scikit-learn refuses texts that have no word between them, such as emoji alone. So one more text has some.
    return vectorizer.fit_transform([*texts, "some words"]).tocsr()[:-1]


def _length_in_whole_words(text: str) -> int:
    """Return the length of a text up to and including its last white space."""
    match = re.match(r".*\s", text, re.DOTALL)
    if match is None:
        return 0
    return match.end()


def _ends_of(text: str) -> str:
    if len(text) <= 2 * _KEPT_AT_EACH_END:
        return text
    return f"{text[:_KEPT_AT_EACH_END]} {text[-_KEPT_AT_EACH_END:]}"
