"""What became of some rows. Tallies add up, in file order, and are stored beside the tokens."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

BROKEN = "broken"  # the reason under which dataset.skip_broken drops rows
_MOST_KINDS = 100  # of remark, column and so on, so that the counts stay small whatever the rows are


class Occurrences(dict[str, tuple[int, str]]):
    """For each kind, how many rows had it and where the first is."""

    def add(self, kind: str, origin: str, rows: int = 1) -> None:
        if kind in self:
            self[kind] = (self[kind][0] + rows, self[kind][1])
        elif len(self) < _MOST_KINDS:
            self[kind] = (rows, origin)

    @property
    def counts(self) -> dict[str, int]:
        return {kind: rows for kind, (rows, _) in self.items()}


@dataclass
class RowCounts:
    read: int = 0
    truncated: int = 0
    lengths: Counter[int] = field(default_factory=Counter)
    formats: Occurrences = field(default_factory=Occurrences)
    dropped: Occurrences = field(default_factory=Occurrences)
    broken: Occurrences = field(default_factory=Occurrences)  # by what is wrong
    notes: Occurrences = field(default_factory=Occurrences)
    warnings: Occurrences = field(default_factory=Occurrences)
    controls: Occurrences = field(default_factory=Occurrences)
    columns: Occurrences = field(default_factory=Occurrences)
    used_columns: set[str] = field(default_factory=set)

    @property
    def kept(self) -> int:
        return self.read - sum(self.dropped.counts.values())

    @property
    def unused_columns(self) -> list[str]:
        return [name for name in self.columns if name not in self.used_columns]

    def add(self, other: RowCounts) -> None:
        self.read += other.read
        self.truncated += other.truncated
        self.lengths.update(other.lengths)
        self.used_columns |= other.used_columns
        for name in _BY_KIND:
            for kind, (rows, origin) in getattr(other, name).items():
                getattr(self, name).add(kind, origin, rows)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"lengths": list(self.lengths.items()), "used_columns": sorted(self.used_columns)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> RowCounts:
        met = {name: Occurrences({kind: tuple(seen) for kind, seen in stored[name].items()}) for name in _BY_KIND}
        lengths, used = Counter(dict(stored["lengths"])), set(stored["used_columns"])
        return cls(stored["read"], stored["truncated"], lengths, used_columns=used, **met)


_BY_KIND = [entry.name for entry in fields(RowCounts) if entry.default_factory is Occurrences]
