"""What a check returns: the rows that it doubts, and how far its judgement of this data can be trusted."""

from __future__ import annotations

from dataclasses import dataclass, field

from recipes.suspects.rows import DataRow
from recipes.system.secrets import hide_in_text

_QUOTED_CHARACTERS = 60


@dataclass(frozen=True)
class Finding:
    """One reason to doubt a row."""

    row: DataRow
    doubt: float  # 1 is just enough to list the row, and more is more suspect
    reason: str
    suggestion: str = ""


@dataclass(frozen=True)
class CheckResult:
    """The result of one check."""

    name: str
    rows: int  # how many different rows it looked at
    findings: list[Finding]
    agreement: float | None = None  # the share of the rows that its judge, if it has one, finds right
    notes: list[str] = field(default_factory=list)


def quoted(text: str) -> str:
    """Return the start of a text on one line and in quotes, for a reason."""
    line = " ".join(hide_in_text(text).split())  # before it is cut, since a part of a secret is not recognised
    if len(line) > _QUOTED_CHARACTERS:
        line = line[:_QUOTED_CHARACTERS] + "..."
    return f"“{line}”"
