"""Applies the decisions in `dataset.corrections` to the rows as they are read, and says what became of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.core.errors import UserError, did_you_mean
from recipes.core.rows import RowKind
from recipes.data.correction_list import ACCEPT, DROP, KEEP, SWAP, ListedRow, edited_column, read_list, row_id_of
from recipes.data.examples import Chat, Example, Message, Pair, Remark, TextPair, UselessRow
from recipes.data.readers.source import Source
from recipes.data.row_counts import RowCounts

DROPPED_BY_CORRECTIONS = "dataset.corrections drops it"
_OTHER_WAYS = f"Write {DROP} there, or correct the row in the data itself."


@dataclass(frozen=True)
class Correction:
    """A suggestion that the user has accepted for one row: another last reply, or `SWAP`."""

    suggestion: str
    origin: str  # the line of the list that accepts it

    def applied(self, example: Example, kind: RowKind) -> Example:
        """Return the corrected example. Raise `UserError` if a row such as this cannot take the suggestion."""
        if kind.hands_columns_on:
            raise UserError(f"{self.origin} changes a reply, but rewards read the row's own columns. {_OTHER_WAYS}")
        if self.suggestion == SWAP:
            return self._swapped(example)
        if isinstance(example, Chat):
            return replace(example, messages=self._with_last_reply(example.messages))
        if isinstance(example, Pair):
            return replace(example, chosen=self._with_last_reply(example.chosen))
        raise UserError(f"{self.origin} changes a reply, but its row is not read as a chat. {_OTHER_WAYS}")

    def _swapped(self, example: Example) -> Example:
        if isinstance(example, Pair):
            return replace(example, chosen=example.rejected, rejected=example.chosen)
        if isinstance(example, TextPair):
            return replace(example, chosen=example.rejected, rejected=example.chosen)
        raise UserError(f"{self.origin} swaps a pair, but this run does not read its row as a pair. {_OTHER_WAYS}")

    def _with_last_reply(self, messages: list[Message]) -> list[Message]:
        *earlier, last = messages
        if not is_plain_reply(last):
            raise UserError(
                f"{self.origin} changes a reply, but its row does not end on one of plain text. {_OTHER_WAYS}"
            )
        return [*earlier, last | {"content": self.suggestion}]


def is_plain_reply(message: Message) -> bool:
    """Return whether a message is a reply that a text can stand in for: one without tool calls or reasoning."""
    return message["role"] == "assistant" and not message.get("tool_calls") and not message.get("reasoning_content")


class Corrections:
    """The lines of one list, and which rows they have met so far. The sources of a mix share them."""

    def __init__(self, file: str, lines: Mapping[str, ListedRow]) -> None:
        self._file = file
        self._lines = lines
        self._rows_met: Counter[str] = Counter()  # by id. Rows that are alike in every cell share theirs
        self._edited_columns: dict[str, str] = {}  # by id

    @classmethod
    def of(cls, config: DatasetConfig) -> Corrections | None:
        """Read the list that `dataset.corrections` names. Return None if it names none."""
        if not config.corrections:
            return None
        return cls(config.corrections, read_list(config))

    def line_for(self, values: Mapping[Any, Any]) -> ListedRow | None:
        """Return the line that names this row, if there is one, and count the row as met."""
        line = self._lines.get(row_id_of(values))
        if line is None:
            return None
        self._rows_met[line.row_id] += 1
        column = edited_column(line, values)
        if column:
            self._edited_columns[line.row_id] = column
        return line

    def correction_for(self, values: Mapping[Any, Any]) -> Correction | None:
        """Return the suggestion that is accepted for this row, if one is. Raise `UselessRow` if the row is dropped."""
        line = self.line_for(values)
        if line is None:
            return None
        if line.decision == DROP:
            raise UselessRow(DROPPED_BY_CORRECTIONS)
        if line.decision == ACCEPT:
            return Correction(line.suggestion, line.origin)
        return None

    def remarks(self, counts: RowCounts, sources: Sequence[Source]) -> Iterator[Remark]:
        """Say what the list did, once the rows are counted. Raise `UserError` if it cannot have done what was meant.

        That cannot be told from a part of the data, so nothing is refused if one of the sources has `max_rows`.
        """
        rows = Counter[str]()
        for row_id, count in self._rows_met.items():
            rows[self._lines[row_id].decision] += count

        if not any(source.config.max_rows for source in sources):
            if not any(decision for decision in rows):
                raise UserError(
                    f"no decision in {self._file} is about a row of this data. The list was made from other data, "
                    "or the rows have changed since. Make a new one with `suspects`."
                )
            self._check_classes(counts)
        yield Remark(
            f"{self._file}: rows corrected: {rows[ACCEPT]:,}, dropped: {rows[DROP]:,}, kept: {rows[KEEP]:,}, "
            f"undecided and so kept: {rows['']:,}"
        )
        if any(self._lines[row_id].suggestion and not self._lines[row_id].decision for row_id in self._rows_met):
            yield Remark(f"a suggestion in {self._file} is taken only where the decision is {ACCEPT}")
        for warning in self.warnings():
            yield Remark(warning, is_warning=True)

    def warnings(self) -> Iterator[str]:
        """Yield a warning of the decisions that met no row, and one of the edits in the list that have no effect."""
        unmet = [line for line in self._lines.values() if line.decision and line.row_id not in self._rows_met]
        if unmet:
            yield (
                f"decisions that were not applied, as their rows have changed or were not read: {len(unmet):,}, "
                f"first at {unmet[0].origin}. Make a new list with `suspects` if the data has changed."
            )
        if self._edited_columns:
            row_id, column = next(iter(self._edited_columns.items()))
            yield (
                f"lines whose copy of the row differs from the data: {len(self._edited_columns):,}, first in {column} "
                f"at {self._lines[row_id].origin}. Such edits are not applied. To change a reply, write it under "
                f"suggestion and {ACCEPT} it."
            )

    def _check_classes(self, counts: RowCounts) -> None:
        """Refuse an accepted label that no other row has, if the replies are classes. It is likely a typo."""
        accepted = [line for line in self._lines.values() if line.decision == ACCEPT and line.suggestion != SWAP]
        accepted = [line for line in accepted if line.row_id in self._rows_met]
        new_labels = Counter[str]()
        for line in accepted:
            new_labels[line.suggestion] += self._rows_met[line.row_id]
        other_rows = replace(counts, read=counts.read - new_labels.total(), answers=counts.answers - new_labels)

        classes = other_rows.classes
        for line in accepted:
            if classes and line.suggestion not in classes:
                raise UserError(
                    f"{line.origin} accepts the label {line.suggestion[:80]}, which no other row has."
                    f"{did_you_mean(line.suggestion, classes)} To add a class, correct the row in the data itself."
                )
