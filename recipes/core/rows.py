"""A kind of row describes itself: what it is read from, how it is tokenized, and how it is counted and shown."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from recipes.core.config import DatasetConfig

if TYPE_CHECKING:
    from torch import Tensor

Row = Mapping[str, Any]  # tokenized, under the trainer's names for its columns
Decode = Callable[[list[int]], str]


class Section(NamedTuple):
    """A part of a row, as a preview shows it."""

    heading: str
    pieces: list[tuple[str, str]]  # a role (context, trained, chosen or rejected) and its text


@dataclass(frozen=True)
class Scored:
    """A model's view of one sequence, for each token that carries loss."""

    log_probs: Tensor
    is_top1: Tensor
    log_sum_sq_probs: Tensor
    sequence: Row


# Among a row's scores: the part of its loss that is a mean over the tokens of its first sequence.
LOSS_BY_TOKEN = "loss_by_token"


class RowKind(ABC):
    """The kinds are in `recipes.data.row_kinds`, with the types of the arguments that are `Any` here."""

    name: str
    # Their lengths are a row's size. The first column opens each of its sequences, and any other ends one.
    columns: tuple[str, ...]
    sample: str  # the bundled file
    formats: tuple[str, ...]  # the usual ones, for a message about a row that has none
    fields: tuple[str, ...]  # that such a row would have to name
    usually_averages_over: str = "rows"
    can_pack: bool = False
    first_sequence: str = ""  # its name, where a row has several
    also_scored_on: tuple[RowKind, ...] = ()
    own_formats: tuple[Any, ...] = ()  # which no other kind reads
    imitates: bool = True  # the model learns to give its replies, so a closed set of them is all that it may say
    reads_label: bool = False  # if not, a row whose label is false is a bad example, and is dropped
    hands_columns_on: bool = False  # to the user's code, so a column that is no field is not lost
    reply_columns: tuple[str, ...] = ()  # which count before the usual ones

    def check(self, config: DatasetConfig) -> Iterable[str]:
        """Return the settings that have no meaning for this kind, each with its fix."""
        return ()

    def with_own_columns(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row as it was read, with any columns added that this kind finds inside other columns."""
        return row

    @abstractmethod
    def prefers(self, row_format: Any, fields: Collection[str]) -> bool:
        """Return whether to take this format first, for a row whose fields fit several."""

    def refusal(self, row_format: Any, fields: Collection[str]) -> str | None:
        """Return why this kind cannot take rows of a format, with the fix, or None if it can."""
        return None

    def normalise(self, example: Any, remarks: list[Any]) -> Any:
        """Return the part of an example that this kind learns, such as only the chosen reply of a pair."""
        return example

    def beside_tokens(self, example: Any, cells: Any) -> Row:
        """Return further columns, which each of the row's sequences gets."""
        return {}

    @abstractmethod
    def tokenize(self, example: Any, labeller: Any, config: DatasetConfig, remarks: list[Any]) -> Any:
        """Return the example as token ids in this kind's `columns`, and add to `remarks` what was done to it."""

    def parts(self, row: Row) -> tuple[int, ...]:
        """Return the number of tokens in each of a row's `columns`."""
        return tuple(len(row[name]) for name in self.columns)

    @abstractmethod
    def prompt(self, row: Row) -> list[int]:
        """Return the tokens of a row's prompt. Rows that share them are not independent of each other."""

    @abstractmethod
    def sequences(self, row: Row) -> list[Row]:
        """Return a row's sequences as `input_ids` and `labels`. A plugin's metrics and loss terms get the first."""

    @abstractmethod
    def metric_weights(self, row: Row) -> dict[str, int]:
        """Return, for each metric of TRL's that is a mean over some tokens, how many of those the row has."""

    def shows_a_good_reply(self, row: Row) -> bool:
        """Return whether the row's first sequence is one that a model should find likely."""
        return True

    def loss_on(self, config: DatasetConfig, row_format: str) -> str | None:
        """Return which tokens carry loss, in words, or None if the settings have no say in that."""
        return None

    @abstractmethod
    def sections(self, row: Row, decode: Decode) -> list[Section]:
        """Return the parts of a row, as a preview shows them."""

    @abstractmethod
    def texts(self, row: Row, decode: Decode) -> dict[str, str]:
        """Return the decoded parts of a row by name, for a preview's JSON."""
