"""Counts right answers as they come, and gives their share an interval, in memory that does not grow with them."""

from __future__ import annotations

import sqlite3
from dataclasses import dataclass


@dataclass(frozen=True)
class Share:
    """The share of some rows whose answer is right, with its 95% interval."""

    value: float
    low: float
    high: float
    rows: int

    def __str__(self) -> str:
        return f"{self.value:.1%}  (95% interval {self.low:.1%} to {self.high:.1%}; rows: {self.rows:,})"


class Tally:
    """The right answers among some rows. Rows with the same prompt are not independent, so those are counted too."""

    def __init__(self) -> None:
        self.rows = 0
        self._right = 0
        self._prompts = sqlite3.connect("")  # a temporary file with a small cache
        self._prompts.execute("CREATE TABLE prompts (digest BLOB PRIMARY KEY, size INTEGER) WITHOUT ROWID")

    def add(self, prompt_digest: bytes, is_right: bool) -> None:
        """Count one row."""
        self.rows += 1
        if is_right:
            self._right += 1
        self._prompts.execute(
            "INSERT INTO prompts VALUES (?, 1) ON CONFLICT (digest) DO UPDATE SET size = size + 1", [prompt_digest]
        )

    def share(self) -> Share | None:
        """Return the share that is right, with Wilson's interval for the effective number of prompts, if any rows."""
        from recipes.evaluate.intervals import wilson_interval

        if not self.rows:
            return None
        (sum_of_squares,) = self._prompts.execute("SELECT SUM(size * size) FROM prompts").fetchone()
        estimate = wilson_interval(self._right / self.rows, self.rows**2 / sum_of_squares)
        assert estimate.low is not None
        assert estimate.high is not None
        return Share(estimate.value, estimate.low, estimate.high, self.rows)

    def close(self) -> None:
        """Delete the temporary file."""
        self._prompts.close()
