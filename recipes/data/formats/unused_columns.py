"""Count what a source's rows hold in the columns that are not used, and decide whether that must stop the run.

An unused cell is significant if it could change what its row asks or teaches: it is neither bookkeeping nor a repeat
of the row's example.
"""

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
from recipes.data.formats.detection import TEXT_LABEL, Reading, fields_named_by_user
from recipes.data.formats.repeats import only_repeats
from recipes.images.sources import looks_like_an_image

# The share of a column's filled cells that may be significant. A column that repeats the prompt may differ from the
# prompt in a few rows.
_MAX_SIGNIFICANT_SHARE = 0.2
_SAMPLE_LENGTH = 40
_MAX_CHOICES = 5

_QUESTION_FIELDS = ("prompt", "context", "messages", "text")
# Words in the name of a column that may mark replies as good or bad, and of one that may say which side won a pair.
_VERDICT_WORDS = {
    "label", "tag", "correct", "good", "ok", "valid", "accepted", "approved", "keep", "helpful", "thumbs", "feedback",
    "vote", "rating", "score", "reward", "quality", "verdict", "passed", "train", "loss", "chosen", "rejected", "bad",
    "status", "stars", "flagged",
}  # fmt: skip
_WINNER_WORDS = {"winner", "better", "safer", "preferred", "preference", "choice", "label", "labels"}
# The heading of a text that is to be classified is a part of that text.
_HEADINGS = ("title", "subject")
# Where the rewards get every column, only these names are taken for a lost part of the question.
_PART_OF_A_QUESTION = re.compile(
    r"(op|option|choice|ending|answer)?[a-j]|(option|choice|ending)s?\d?|.*(passages?|documents?|code|schema|table)"
    r"|paragraph|body|story|facts?|context|input|question|instruction"
)
# Beside plain text, these columns most often describe the text, but they may be the reply that the model should give.
_MAY_BE_A_LABEL = ("title", "language", "lang", "author")
_MARKUP_SUFFIXES = ("html", "markdown", "md", "raw")
# No setting can make use of these columns, so they get a warning with this advice, and never stop a run.
_ADVICE_BY_UNUSABLE_COLUMN = {
    plain_name(name): advice
    for names, advice in (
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
    """What was seen in one unused column, over many rows. The data cache stores these fields by name."""

    filled: int = 0  # the number of cells that are not blank
    telling: int = 0  # the number of significant cells. The fields below describe only those
    origin: str = ""  # the place of the first significant cell's row
    sample: str = ""  # the beginning of the first significant cell
    read_as: dict[str, str] = field(default_factory=dict)  # the column of each field that its row was made of
    are_numbers: bool = True
    values: list[str] = field(default_factory=list)  # the different values, up to one more than `_MAX_CHOICES`

    @property
    def is_in_doubt(self) -> bool:
        """Whether so many of the column's cells are significant that leaving it out may be a mistake."""
        return self.telling > _MAX_SIGNIFICANT_SHARE * self.filled

    @property
    def is_categorical(self) -> bool:
        """Whether the column has a few short values, by which rows could be kept or left out."""
        return 1 < len(self.values) <= _MAX_CHOICES and all(len(value) < _SAMPLE_LENGTH for value in self.values)

    @property
    def has_bad_verdicts(self) -> bool:
        """Whether every value marks a reply as good or bad (1 or 0, yes or no), and at least one marks it as bad."""
        verdicts = set(map(verdict_in, self.values))
        return False in verdicts and None not in verdicts

    def add_significant(self, value: Any, origin: str, reading: Reading) -> None:
        """Count a significant cell from the row at `origin`. The first one is kept as the column's sample."""
        if not self.telling:
            self.origin = origin
            self.sample = sample_of(value)
            self.read_as = _columns_read(reading)
        self.telling += 1
        self.are_numbers &= is_number(value)
        self._add_values([str(value)[:_SAMPLE_LENGTH].strip()])

    def add(self, other: UnusedColumn) -> None:
        """Merge in the counts of the same column from later rows."""
        if not self.telling:
            self.origin = other.origin
            self.sample = other.sample
            self.read_as = other.read_as
        self.filled += other.filled
        self.telling += other.telling
        self.are_numbers &= other.are_numbers
        self._add_values(other.values)

    def _add_values(self, values: list[str]) -> None:
        """Remember the new ones among `values`, until there are too many for the column to be categorical."""
        self.values = list(dict.fromkeys(self.values + values))[: _MAX_CHOICES + 1]


class UnusedColumnCounter:
    """Judges the cells that each row leaves unused, and counts them by column."""

    def __init__(self, config: DatasetConfig, rows: RowKind) -> None:
        self._config = config
        self._rows = rows

    def count_row(
        self,
        unused: Mapping[Any, Any],
        example: Example,
        reading: Reading,
        origin: str,
        counts: dict[str, UnusedColumn],
    ) -> Remarks:
        """Add a row's unused cells to `counts`. Return warnings for the cells that should not stop a run instead."""
        remarks = []
        for name, value in _with_inner_verdicts(unused):
            if is_blank(value) or self._config.ignores(name):
                continue

            advice = _ADVICE_BY_UNUSABLE_COLUMN.get(plain_name(name))
            if advice:
                remarks.append(_not_used(name, advice))
            elif looks_like_an_image(value):
                if self._config.images != "ignore":
                    remarks.append(_not_used(name, _IF_IMAGES))
            elif len(unused) == 1 and plain_name(name) in _MAY_BE_A_LABEL and self._may_lack_a_reply(example):
                remarks.append(_not_used(name, f"If it is the reply to the text, add dataset.completion='{{{name}}}'"))
            else:
                column = counts.setdefault(str(name), UnusedColumn())
                column.filled += 1
                if self._is_significant(name, value, example, reading):
                    column.add_significant(value, origin, reading)
        return remarks

    def _is_significant(self, name: Any, value: Any, example: Example, reading: Reading) -> bool:
        """Return whether an unused cell could change what its row asks or teaches."""
        if isinstance(example, Tokens):
            return False
        if self._may_name_the_winner(name):
            return True
        if self._is_expected_to_be_unused(name, value, reading):
            return False
        if reading.name == TEXT_LABEL and plain_name(name) in _HEADINGS:
            return True

        has_reply = not isinstance(example, Document)
        if is_bookkeeping(name, value, has_reply=has_reply):
            return False
        if not has_reply:  # a reply that is extracted from a text repeats a part of it, so repeats count here
            return True
        return not only_repeats(name, value, example)

    def _may_name_the_winner(self, name: Any) -> bool:
        """Return whether the column may say row by row which side won, although the user fixed one as `chosen`."""
        return "chosen" in map(field_of, self._config.columns) and not _WINNER_WORDS.isdisjoint(words_of(name))

    def _may_lack_a_reply(self, example: Example) -> bool:
        """Return whether the row was read as plain text by detection, so that its reply may have been overlooked."""
        return isinstance(example, Document) and self._config.format == "auto"

    def _is_expected_to_be_unused(self, name: Any, value: Any, reading: Reading) -> bool:
        """Return whether a cell is for the rewards, is for another method, or is a used column in another markup."""
        if self._rows.hands_columns_on:
            return not _PART_OF_A_QUESTION.fullmatch(plain_name(name))

        # Rows often have both a pair and a completion, and each method takes its own.
        named_field = field_of(str(name))
        if reading.format.is_pair:
            if named_field in ("completion", "label", "images"):
                return True
        elif named_field in ("chosen", "rejected", "images"):
            return verdict_in(value) is None

        # For example, answer_html is another form of answer.
        words = words_of(name)
        if len(words) < 2 or words[-1] not in _MARKUP_SUFFIXES:
            return False
        return any(words[:-1] == words_of(column.name) for column in reading.columns.values())


def columns_that_may_matter(columns: Mapping[str, UnusedColumn]) -> dict[str, UnusedColumn]:
    """Return the unused columns with so many significant cells that leaving them out may be a mistake."""
    return {name: column for name, column in columns.items() if column.is_in_doubt}


def columns_that_stop_the_run(columns: Mapping[str, UnusedColumn], config: DatasetConfig) -> dict[str, UnusedColumn]:
    """Return the unused columns that stop a run until the user says what they mean.

    A user who has said what the question is made of has seen the other columns. Then only a column that marks bad
    replies stops the run.
    """
    if config.format == "trl":  # the run is to match TRL's, which ignores them
        return {}

    named = fields_named_by_user(config) | {config.format}
    if named.isdisjoint(_QUESTION_FIELDS) or config.format == "messages":
        return columns_that_may_matter(columns)
    return {
        name: column for name, column in columns_that_may_matter(columns).items() if _marks_bad_replies(name, column)
    }


def sample_of(value: Any) -> str:
    """Return the beginning of a value on one line, short enough to quote in a message."""
    text = " ".join(str(value)[: 10 * _SAMPLE_LENGTH].split())
    if len(text) <= _SAMPLE_LENGTH:
        return text
    return f"{text[:_SAMPLE_LENGTH]}..."


def is_named_as_a_verdict(name: str) -> bool:
    """Return whether a column's name, such as `rating` or `winner`, suggests that it judges the replies."""
    return any(word in _VERDICT_WORDS or word in _WINNER_WORDS for word in words_of(name))


def _not_used(name: Any, advice: str) -> Remark:
    return Remark(f"the column {name} is not used. {advice}", is_warning=True)


def _marks_bad_replies(name: str, column: UnusedColumn) -> bool:
    """Return whether a column seems to say which side of a pair won, or to mark some replies as bad."""
    if "chosen" in column.read_as:
        return column.is_categorical and not _WINNER_WORDS.isdisjoint(words_of(name))
    return is_named_as_a_verdict(name) and column.has_bad_verdicts and "text" not in column.read_as


def _with_inner_verdicts(unused: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each cell's name and value, and any marks of good and bad inside it, such as `metadata.feedback`."""
    for name, value in unused.items():
        yield name, value
        if not isinstance(value, Mapping):
            continue
        for key, inner in value.items():
            if is_named_as_a_verdict(key) and verdict_in(inner) is not None:
                yield f"{name}.{key}", inner


def _columns_read(reading: Reading) -> dict[str, str]:
    """Return the column behind each main field of a reading, as a setting would name it, with the prompt first."""
    fields = (*reading.format.needs, *reading.format.may_build)
    if "prompt" in fields:
        fields = ("prompt", "context", *fields)
    columns = {name: reading.columns[name] for name in fields if name in reading.columns}
    return {name: column.path for name, column in columns.items() if column.names}
