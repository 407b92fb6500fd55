"""A run's suspects.json, which holds the result of the last `suspects` command on the run's data."""

from __future__ import annotations

from pathlib import Path

from recipes.report.records import read_stored
from recipes.run_folder.schema import Stored

SUSPECTS = "suspects.json"


class ShownSuspect(Stored):
    """One of the most suspect rows. Long texts have lost their middle."""

    source_row: str
    prompt: str
    reply: str  # of a pair, the chosen one
    rejected: str | None
    reason: str
    suggestion: str


class Check(Stored):
    """What one check found."""

    name: str
    rows: int  # the different rows that it looked at; 0 if it could not be made
    found: int
    agreement: float | None  # the share of the rows that its judge, if it has one, finds right

    @property
    def in_words(self) -> str:
        if not self.rows:
            return "not looked for"
        if self.agreement is None:
            return f"{self.found:,}"
        return f"{self.found:,} (the check agrees with {self.agreement:.0%} of {self.rows:,} rows)"


class Suspects(Stored):
    """The result of one `suspects` command."""

    data: str
    format: str
    to: str
    setting: str  # the argument that applies the list to a run
    rows: int  # all that were read
    suspects: int
    checks: list[Check]
    left_out: dict[str, int]  # the rows that could not be checked, by the reason
    notes: list[str]
    first: list[ShownSuspect]

    @property
    def headline(self) -> str:
        return f"Suspects: {self.suspects:,} of {self.rows:,} rows of {self.data}, read as {self.format}"


def read_suspects(folder: Path, damage: list[str]) -> Suspects | None:
    """Return a run's suspects, if they were looked for. Add a warning to `damage` if their file is damaged."""
    return read_stored(Suspects.model_validate, folder / SUSPECTS, damage)
