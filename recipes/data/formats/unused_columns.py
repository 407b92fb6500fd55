"""What the rows of a source hold in columns that are not used, and whether that must stop the run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.core.rows import RowKind
from recipes.data.examples import Document, Example, Remark, Remarks, Tokens
from recipes.data.formats.bookkeeping import is_bookkeeping, is_number, words_of
from recipes.data.formats.cells import is_blank, verdict_in
from recipes.data.formats.columns import FIELDS, field_of, plain_name
from recipes.data.formats.detection import Reading
from recipes.data.formats.repeats import only_repeats
from recipes.images.sources import looks_like_an_image

_TELLING_SHARE = 0.2  # of a column's filled cells. One that repeats the prompt may differ from it in a few rows
_SAMPLE_LENGTH, _MOST_CHOICES = 40, 5
_OF_THE_QUESTION = ("prompt", "context", "messages", "text")
_OF_A_VERDICT = {"label", "tag", "correct", "good", "ok", "valid", "accepted", "approved", "keep", "helpful", "thumbs"}
_OF_A_VERDICT |= {"feedback", "vote", "rating", "score", "reward", "quality", "verdict", "passed", "train", "loss"}
_OF_A_VERDICT |= {"chosen", "rejected", "bad", "status", "stars", "flagged"}
_OF_A_WINNER = {"winner", "better", "safer", "preferred", "preference", "choice", "label", "labels"}
_HEADINGS = ("title", "subject")  # of a text that is to be classified, and so a part of it
# Where the rewards get every column, only these are taken for a lost part of the question.
_PART_OF_A_QUESTION = re.compile(
    r"(op|option|choice|ending|answer)?[a-j]|(option|choice|ending)s?\d?|.*(passages?|documents?|code|schema|table)"
    r"|paragraph|body|story|facts?|context|input|question|instruction"
)
# Beside plain text these are most often about it, but they may be what the model should give for it.
_MAY_BE_A_LABEL = ("title", "language", "lang", "author")
_OTHER_FORMS = ("html", "markdown", "md", "raw")
# No setting can make use of these, so they are a warning.
_UNUSABLE = {
    plain_name(name): reason
    for names, reason in (
        (("masked", *FIELDS["completion_mask"]), "To turn loss off, give the row or the message weight: 0"),
        (FIELDS["recordings"], "Only text and images are trained on"),
        (("position_ids", "seq_lengths"), "Give rows unpacked, with train.packing=true"),
        (("margin",), "Every pair counts alike"),
    )
    for name in names
}
_IF_IMAGES = "If it has the images to train on, name it in dataset.columns.images"


@dataclass
class UnusedColumn:
    filled: int = 0  # cells
    telling: int = 0  # those that are neither bookkeeping nor a repeat. The fields below are about them
    origin: str = ""  # of the first
    sample: str = ""
    read_as: dict[str, str] = field(default_factory=dict)  # the column of each field that its row was made of
    are_numbers: bool = True
    values: list[str] = field(default_factory=list)  # the different ones, up to one more than a choice may have

    @property
    def is_in_doubt(self) -> bool:
        return self.telling > _TELLING_SHARE * self.filled

    @property
    def is_a_choice(self) -> bool:
        """Whether it has a few short values, by which rows could be kept or left out."""
        return 1 < len(self.values) <= _MOST_CHOICES and all(len(value) < _SAMPLE_LENGTH for value in self.values)

    @property
    def has_bad_verdicts(self) -> bool:
        """Whether all its values are such as 1 and 0, or yes and no, and some are the second."""
        verdicts = set(map(verdict_in, self.values))
        return False in verdicts and None not in verdicts

    def add_telling(self, value: Any, origin: str, reading: Reading) -> None:
        if not self.telling:
            self.origin, self.sample, self.read_as = origin, sample_of(value), _columns_read(reading)
        self.telling += 1
        self.are_numbers &= is_number(value)
        self._note_values([str(value)[:_SAMPLE_LENGTH].strip()])

    def add(self, other: UnusedColumn) -> None:
        if not self.telling:
            self.origin, self.sample, self.read_as = other.origin, other.sample, other.read_as
        self.filled += other.filled
        self.telling += other.telling
        self.are_numbers &= other.are_numbers
        self._note_values(other.values)

    def _note_values(self, values: list[str]) -> None:
        self.values = list(dict.fromkeys(self.values + values))[: _MOST_CHOICES + 1]


class UnusedColumnCounter:
    """Looks at what a row leaves unused."""

    def __init__(self, config: DatasetConfig, rows: RowKind) -> None:
        self._config, self._rows = config, rows

    def look_at(
        self,
        unused: Mapping[Any, Any],
        example: Example,
        reading: Reading,
        origin: str,
        counts: dict[str, UnusedColumn],
    ) -> Remarks:
        """Add these cells to their columns' `counts`, and return the warnings of those that no setting could use."""
        remarks = []
        for name, value in _with_inner_verdicts(unused):
            if is_blank(value) or self._config.ignores(name):
                continue
            reason = _UNUSABLE.get(plain_name(name))
            if reason:
                remarks.append(Remark(f"the column {name} is not used. {reason}", is_warning=True))
            elif looks_like_an_image(value):
                if self._config.images != "ignore":
                    remarks.append(Remark(f"the column {name} is not used. {_IF_IMAGES}", is_warning=True))
            elif len(unused) == 1 and plain_name(name) in _MAY_BE_A_LABEL and self._may_lack_a_reply(example):
                fix = f"If it is the reply to the text, add dataset.completion='{{{name}}}'"
                remarks.append(Remark(f"the column {name} is not used. {fix}", is_warning=True))
            else:
                column = counts.setdefault(str(name), UnusedColumn())
                column.filled += 1
                if self._is_telling(name, value, example, reading):
                    column.add_telling(value, origin, reading)
        return remarks

    def _may_rank_sides(self, name: Any) -> bool:
        """Whether the user has called one column the chosen one, though this may say row by row which side won."""
        return "chosen" in map(field_of, self._config.columns) and not _OF_A_WINNER.isdisjoint(words_of(name))

    def _may_lack_a_reply(self, example: Example) -> bool:
        return isinstance(example, Document) and self._config.format == "auto"

    def _is_accounted_for(self, name: Any, value: Any, example: Example, reading: Reading) -> bool:
        if isinstance(example, Tokens):
            return True
        if self._may_rank_sides(name):
            return False
        words = words_of(name)
        if self._rows.hands_columns_on:
            return not _PART_OF_A_QUESTION.fullmatch(plain_name(name))
        # Rows often have a pair and a completion, and each method takes its own.
        of_other_methods = ("completion", "label") if reading.format.is_pair else ("chosen", "rejected")
        if field_of(str(name)) in (*of_other_methods, "images"):
            return reading.format.is_pair or verdict_in(value) is None
        is_another_form = words[1:] and words[-1] in _OTHER_FORMS  # as answer_html is of answer
        return bool(is_another_form) and any(words[:-1] == words_of(one.name) for one in reading.columns.values())

    def _is_telling(self, name: Any, value: Any, example: Example, reading: Reading) -> bool:
        """Whether the cell could change what its row asks or teaches."""
        if self._is_accounted_for(name, value, example, reading):
            return False
        is_a_heading = reading.name == "text_label" and plain_name(name) in _HEADINGS
        if is_a_heading or self._may_rank_sides(name):
            return True
        has_reply = not isinstance(example, Document)  # what is taken from a text repeats a part of it
        if is_bookkeeping(name, value, has_reply=has_reply):
            return False
        return not (has_reply and only_repeats(name, value, example))


def in_doubt(columns: Mapping[str, UnusedColumn]) -> dict[str, UnusedColumn]:
    return {name: column for name, column in columns.items() if column.is_in_doubt}


def must_be_settled(columns: Mapping[str, UnusedColumn], config: DatasetConfig) -> dict[str, UnusedColumn]:
    """The columns that stop a run.

    A user who has said what the question is made of has seen the others. Then only marks of bad replies stop it.
    """
    if config.format == "trl":  # the run is to be TRL's
        return {}
    named = {*config.templates, *map(field_of, config.columns), config.format}
    if named.isdisjoint(_OF_THE_QUESTION) or config.format == "messages":
        return in_doubt(columns)
    return {name: column for name, column in in_doubt(columns).items() if _marks_bad_replies(name, column)}


def sample_of(value: Any) -> str:
    text = " ".join(str(value)[: 10 * _SAMPLE_LENGTH].split())
    if len(text) <= _SAMPLE_LENGTH:
        return text
    return f"{text[:_SAMPLE_LENGTH]}..."


def is_named_as_a_verdict(name: str) -> bool:
    return not (_OF_A_VERDICT | _OF_A_WINNER).isdisjoint(words_of(name))


def _marks_bad_replies(name: str, column: UnusedColumn) -> bool:
    if "chosen" in column.read_as:
        return column.is_a_choice and not _OF_A_WINNER.isdisjoint(words_of(name))
    return is_named_as_a_verdict(name) and column.has_bad_verdicts and "text" not in column.read_as


def _with_inner_verdicts(unused: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """The cells, and any marks of good and bad inside them, such as a log's `metadata.feedback`."""
    for name, value in unused.items():
        yield name, value
        for key, inner in value.items() if isinstance(value, Mapping) else ():
            if is_named_as_a_verdict(key) and verdict_in(inner) is not None:
                yield f"{name}.{key}", inner


def _columns_read(reading: Reading) -> dict[str, str]:
    fields = (*reading.format.needs, *reading.format.may_build)
    if "prompt" in fields:
        fields = ("prompt", "context", *fields)
    columns = {name: reading.columns[name] for name in fields if name in reading.columns}
    return {name: column.path for name, column in columns.items() if column.names}
