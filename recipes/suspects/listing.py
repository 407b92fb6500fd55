"""Writes the list of suspects, in the form that `dataset.corrections` reads."""

from __future__ import annotations

import glob
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from recipes.core.errors import UserError
from recipes.data.correction_list import ACCEPT, LIST_COLUMNS, protected_in_csv
from recipes.data.formats.columns import plain_name
from recipes.data.readers.source import Source
from recipes.predict.tables import check_destination, check_size, write_table
from recipes.run_folder.durable import explaining_disk_trouble
from recipes.suspects.findings import Finding
from recipes.suspects.rows import DataRow

_LONGEST_SUGGESTION = 32_000  # characters. A spreadsheet would cut a longer one, and it would be accepted so


@dataclass(frozen=True)
class Line:
    """A line of the list."""

    row: DataRow
    reason: str
    suggestion: str
    decision: str

    @classmethod
    def of(cls, suspect: Finding, decision: str) -> Line:
        """Return a suspect's line, with the decision that the command fills in. Only a suggestion can be accepted."""
        suggestion = suspect.suggestion
        if len(suggestion) > _LONGEST_SUGGESTION:
            suggestion = ""
        if decision == ACCEPT and not suggestion:
            decision = ""
        return cls(suspect.row, suspect.reason, suggestion, decision)

    @property
    def source_row(self) -> str:
        """Where the row is in the data, and how often."""
        if self.row.copies > 1:
            return f"{self.row.origin}, and {self.row.copies - 1:,} more alike"
        return self.row.origin


def check_place_of_list(to: Path, sources: Sequence[Source]) -> None:
    """Raise `UserError` unless `to` can be written, and would not be read as part of the data from then on."""
    check_destination(to)
    for source in sources:
        path = Path(source.config.path or "")
        is_inside = path.is_dir() and to.resolve().is_relative_to(path.resolve())
        is_matched = glob.has_magic(str(path)) and to.absolute().match(str(path.absolute()))
        if is_inside or is_matched:
            raise UserError(f"to={to} would be read as a part of {path} by the next run. Name a file elsewhere.")


def write_list(to: Path, lines: Sequence[Line], all_rows: Collection[DataRow]) -> list[str]:
    """Write the lines under the columns of `all_rows` and then `LIST_COLUMNS`. Return warnings about changed cells."""
    data_columns = list(dict.fromkeys(str(name) for row in all_rows for name in row.values))
    own_columns = [_unused_name(name, data_columns) for name in LIST_COLUMNS]

    table = []
    for line in lines:
        suggestion = line.suggestion
        if to.suffix.lower() in (".csv", ".tsv"):
            suggestion = protected_in_csv(suggestion)
        own_cells = (line.source_row, line.reason, suggestion, line.decision, line.row.row_id)
        cells = {str(name): value for name, value in line.row.values.items()}
        table.append(cells | dict(zip(own_columns, own_cells, strict=True)))

    check_size(to, len(table))
    with explaining_disk_trouble(to.parent, advice="Make room, or name another to=."):
        to.parent.mkdir(parents=True, exist_ok=True)
        return write_table(to, data_columns + own_columns, lambda: [table])


def _unused_name(name: str, columns: Sequence[str]) -> str:
    """Return `name`, or name_2, name_3 and so on if the data has a column that a reader would take for the same."""
    taken = set(map(plain_name, columns))
    candidate = name
    number = 1
    while plain_name(candidate) in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
