"""Counts of what became of the rows. Each batch's counts are added up in file order, and cached beside the tokens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from recipes.data.formats.unused_columns import UnusedColumn
from recipes.data.reply_shape import Shape, reply_schema

BROKEN = "broken"  # the reason under which dataset.skip_broken drops rows
JSON_OBJECTS = "JSON objects"  # the kind of a row whose replies are all such
OTHER_REPLIES = "other replies"
MAX_CLASSES = 10_000  # a run records the name of every class
_MAX_SHARE_OF_UNIQUE_ANSWERS = 0.02
_MIN_ROWS_PER_CLASS = 4
_MIN_SHARE_OF_EXACT_REPLIES = 0.8
_MAX_KINDS = 100  # of remark, format and so on, so that the counts stay small whatever the rows are

# The fields of `RowCounts` whose types JSON lacks.
_OCCURRENCE_FIELDS = ("formats", "dropped", "broken", "notes", "warnings", "controls", "reply_kinds")
_SET_FIELDS = ("used_columns", "system_prompts", "prompt_templates")
_INT_KEYED_FIELDS = ("lengths", "image_tokens")


class Occurrences(dict[str, tuple[int, str]]):
    """Maps each kind of thing, such as a format or a problem, to how many rows had it and where the first one is."""

    def add(self, kind: str, origin: str, rows: int = 1) -> None:
        """Count `rows` more rows of this kind. A new kind is ignored once there are `_MAX_KINDS` kinds."""
        if kind in self:
            rows_so_far, first_origin = self[kind]
            self[kind] = (rows_so_far + rows, first_origin)
        elif len(self) < _MAX_KINDS:
            self[kind] = (rows, origin)

    @property
    def counts(self) -> dict[str, int]:
        """The number of rows of each kind."""
        return {kind: rows for kind, (rows, _) in self.items()}


@dataclass
class RowCounts:
    """What became of the rows of a batch, a source or a whole run, and what those rows have in common."""

    read: int = 0
    truncated: int = 0
    lengths: Counter[int] = field(default_factory=Counter)  # the number of rows of each length in tokens, uncut
    formats: Occurrences = field(default_factory=Occurrences)
    dropped: Occurrences = field(default_factory=Occurrences)  # by the reason
    broken: Occurrences = field(default_factory=Occurrences)  # by what is wrong
    notes: Occurrences = field(default_factory=Occurrences)
    warnings: Occurrences = field(default_factory=Occurrences)
    controls: Occurrences = field(default_factory=Occurrences)  # by the control token that the row's text spells out
    columns: dict[str, None] = field(default_factory=dict)  # in the order in which they first appeared
    used_columns: set[str] = field(default_factory=set)
    left_over: dict[str, UnusedColumn] = field(default_factory=dict)  # what some of the unused columns hold
    answers: Counter[str] = field(default_factory=Counter)  # short replies, until there are too many to be classes
    image_tokens: Counter[int] = field(default_factory=Counter)  # the number of images of each length in tokens
    # Enough of the rows' system prompts and prompt templates to tell whether all rows have the same. "" means none.
    system_prompts: set[str] = field(default_factory=set)
    prompt_templates: set[str] = field(default_factory=set)  # the pieces of each, as JSON
    longest_reply: int = 0  # in tokens
    has_thoughts: bool = False  # whether any reply that is learnt has reasoning
    exact_replies: int = 0  # the rows whose reply has one right wording
    reply_kinds: Occurrences = field(default_factory=Occurrences)  # `JSON_OBJECTS` or `OTHER_REPLIES`
    reply_shape: Shape = field(default_factory=Shape)  # of the replies that are JSON objects

    @property
    def kept(self) -> int:
        """The number of rows that were not dropped."""
        return self.read - sum(self.dropped.counts.values())

    @property
    def dropped_or_truncated(self) -> int:
        return self.read - self.kept + self.truncated

    @property
    def unused_columns(self) -> list[str]:
        return [name for name in self.columns if name not in self.used_columns]

    @property
    def classes(self) -> tuple[str, ...]:
        """The different replies, sorted, if they are a closed set or come from a table of labels. Else empty."""
        is_table_of_labels = self._could_be_classes and list(self.formats) == ["text_label"]
        if self._is_closed_set or is_table_of_labels:
            return tuple(sorted(self.answers))
        return ()

    @property
    def has_exact_replies(self) -> bool:
        """Whether the replies are right or wrong, as labels and fields are, rather than free text."""
        return self._is_closed_set or self.exact_replies >= _MIN_SHARE_OF_EXACT_REPLIES * self.kept

    @property
    def reply_schema(self) -> dict[str, Any] | None:
        """The JSON Schema of the replies, if they are all JSON objects."""
        if OTHER_REPLIES in self.reply_kinds:
            return None
        return reply_schema(self.reply_shape)

    @property
    def _could_be_classes(self) -> bool:
        """Whether every kept row has a short reply, and there are several different replies but not too many."""
        return 1 < len(self.answers) <= MAX_CLASSES and self.answers.total() == self.kept

    @property
    def _is_closed_set(self) -> bool:
        """Whether a new row would most likely repeat one of the replies that were seen.

        The share of rows whose reply was seen only once estimates how often a new row would have a new reply.
        """
        seen_once = list(self.answers.values()).count(1)
        few_are_unique = seen_once <= _MAX_SHARE_OF_UNIQUE_ANSWERS * self.kept
        has_enough_rows = self.kept >= _MIN_ROWS_PER_CLASS * len(self.answers)
        return self._could_be_classes and few_are_unique and has_enough_rows

    def add_remark(self, text: str, origin: str, *, is_warning: bool, rows: int = 1) -> None:
        """Count a note or a warning. `rows=0` marks a remark about the whole source."""
        if is_warning:
            self.warnings.add(text, origin, rows)
        else:
            self.notes.add(text, origin, rows)

    def add(self, other: RowCounts) -> None:
        """Add the counts of later rows to these counts."""
        self.read += other.read
        self.truncated += other.truncated
        self.lengths.update(other.lengths)
        self.image_tokens.update(other.image_tokens)
        for name in _OCCURRENCE_FIELDS:
            for kind, (rows, origin) in getattr(other, name).items():
                getattr(self, name).add(kind, origin, rows)

        self.columns |= other.columns
        self.used_columns |= other.used_columns
        for name, column in other.left_over.items():
            self.left_over.setdefault(name, UnusedColumn()).add(column)

        if len(self.answers) <= MAX_CLASSES:
            self.answers.update(other.answers)
        self.system_prompts = _at_most_two(self.system_prompts | other.system_prompts)
        self.prompt_templates = _at_most_two(self.prompt_templates | other.prompt_templates)
        self.longest_reply = max(self.longest_reply, other.longest_reply)
        self.has_thoughts |= other.has_thoughts
        self.exact_replies += other.exact_replies
        self.reply_shape.add(other.reply_shape)

    def to_json(self) -> dict[str, Any]:
        """Return the counts as values that `json.dumps` can write and `from_json` can read back."""
        values = dict(vars(self))
        for name in _INT_KEYED_FIELDS:  # as pairs, because JSON would turn the keys into strings
            values[name] = list(values[name].items())
        for name in _SET_FIELDS:
            values[name] = sorted(values[name])
        values["left_over"] = {name: asdict(column) for name, column in self.left_over.items()}
        values["reply_shape"] = self.reply_shape.to_json()
        return values

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> RowCounts:
        """Rebuild the counts from what `to_json` returned."""
        values = dict(stored)
        for name in _OCCURRENCE_FIELDS:
            values[name] = Occurrences({kind: (rows, origin) for kind, (rows, origin) in stored[name].items()})
        for name in (*_INT_KEYED_FIELDS, "answers"):
            values[name] = Counter(dict(stored[name]))
        for name in _SET_FIELDS:
            values[name] = set(stored[name])
        values["left_over"] = {name: UnusedColumn(**column) for name, column in stored["left_over"].items()}
        values["reply_shape"] = Shape.from_json(stored["reply_shape"])
        return cls(**values)


def shared_by_all(texts_by_source: Iterable[set[str]]) -> str:
    """Return the text that every row of every source has, or "" if the rows differ."""
    different = set[str]().union(*texts_by_source)
    if len(different) == 1:
        return different.pop()
    return ""


def _at_most_two(texts: set[str]) -> set[str]:
    """Return the first two texts in sorted order. Two are enough to show that the rows differ."""
    return set(sorted(texts)[:2])
