"""Filters for text that arrives in pieces. Each holds back what the next piece may still change."""

from __future__ import annotations

import re
from collections.abc import Sequence

# Blank lines, or the one space that a template such as `Assistant:` leaves to the reply. Indentation is neither.
_OPENING_SPACE = re.compile(r"\A(?:\s*\n| (?=\S))")


class Trimmer:
    """Drops the white space around each part of a reply, such as its thought, but not its first line's indentation."""

    def __init__(self) -> None:
        self._held = ""
        self._has_words = False

    def begin_part(self) -> None:
        """Note that one part ends here, and the next begins."""
        self._held = ""
        self._has_words = False

    def passed(self, text: str) -> str:
        """Take the part's next text, and return what is now certain to stay."""
        text = self._held + text
        words = text.rstrip()
        self._held = text[len(words) :]
        if words and not self._has_words:
            self._has_words = True
            return _OPENING_SPACE.sub("", words)
        return words


class StopFilter:
    """Passes an answer on up to the first stop string, even one that arrives in several pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.has_stopped = False
        self.held = ""  # the end of the text so far, which may be the start of a stop string
        self._stops = stops

    def passed(self, text: str) -> str:
        """Take the answer's next text, and return what is now certain to come before any stop string."""
        if self.has_stopped:
            return ""
        text = self.held + text
        starts = [text.index(stop) for stop in self._stops if stop in text]
        if starts:
            self.has_stopped = True
            self.held = ""
            return text[: min(starts)]

        end = 0
        while not any(stop.startswith(text[end:]) for stop in self._stops) and end < len(text):
            end += 1
        self.held = text[end:]
        return text[:end]
