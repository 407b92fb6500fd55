"""The result of translating another tool's config file into our keys."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class TranslatedKeys(NamedTuple):
    """One line of the table that shows the user what became of their file."""

    their_keys: str
    our_settings: dict[str, Any]
    reason: str


@dataclass
class Translation:
    """The settings and environment variables that a file amounts to, and the lines that explain them."""

    settings: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    lines: list[TranslatedKeys] = field(default_factory=list)

    def add(self, their_keys: str, our_settings: Mapping[str, Any], reason: str = "") -> None:
        """Record that some keys of the file become these settings. With no settings, `reason` says why."""
        self.settings |= our_settings
        self.lines.append(TranslatedKeys(their_keys, dict(our_settings), reason))
