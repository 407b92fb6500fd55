"""How `evaluate` measures what a run was trained towards, where the run's rows do not hold that."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from recipes.core.rows import Row, RowKind
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.schema import RunRecord

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

    from recipes.inference.models import Models


@dataclass(frozen=True)
class EvaluatedRows:
    """The rows on which two models are compared, in the tuned model's tokens."""

    rows: Sequence[Row]
    origins: Sequence[str]  # where each row is in its file
    kind: RowKind
    are_of_the_recipes_kind: bool  # whether the run's recipe could train on such rows
    are_shared: bool  # whether the other model is given the same tokens


@dataclass(frozen=True)
class ModelOutput:
    """What one of the two compared models gave."""

    measured: Sequence[float]  # what `Evaluator.measure` returned for this model
    replies: Sequence[tuple[int, list[int]]]  # for each prompt that was asked: its row's position, and the reply's ids
    tokenizer: PreTrainedTokenizerBase
    stop_token_ids: Collection[int]


@dataclass(frozen=True)
class RowValues:
    """One figure's value on each row, for both models. `evaluate` works out their means and intervals."""

    name: str  # the figure's key in the JSON
    label: str
    base: Sequence[float]
    tuned: Sequence[float]
    prompts: Sequence[Hashable]  # one for each row. Rows with the same prompt are not independent
    weights: Sequence[float] | None = None  # each row's tokens, if its value is a sum over those
    better: int = 1  # 1 if more is better, and -1 if less is


class Evaluator(ABC):
    """Measures two models by one of a finished run's components, such as its teacher or its rewards.

    `evaluate` calls `prepare` once, then `measure` with each of the two models, and then `row_values`. A run with an
    evaluator was trained on another loss than that of its rows' tokens.
    """

    figure_names: ClassVar[tuple[str, ...]]  # which a user's `metric=` may not take
    measured_on: ClassVar[Literal["replies", "scores"]]  # what a model writes, or how likely it finds the rows

    def __init__(self, run: FinishedRun) -> None:
        self.run = run
        self.notes: list[str] = []  # on what could not be measured
        self.errors: list[str] = []  # each makes the command exit with 1, though all other figures stand

    @classmethod
    @abstractmethod
    def applies_to(cls, record: RunRecord) -> bool:
        """Return whether the run with this record was trained with the evaluator's component."""

    @property
    def max_new_tokens(self) -> int:
        """The most tokens of a generated reply, unless the command sets that. 0 leaves it to `evaluate`."""
        return 0

    def left_out(self, *, generates: bool) -> list[str]:
        """Return why any of its figures will be missing, as far as that is known before a model is loaded."""
        return []

    def prepare(self, models: Models, data: EvaluatedRows) -> None:
        """Do any work that needs the devices to itself. Neither of the compared models is loaded yet."""
        return

    def measure(self, model: torch.nn.Module) -> list[float]:
        """Return any values that need one of the compared models to be loaded."""
        return []

    @abstractmethod
    def row_values(self, data: EvaluatedRows, base: ModelOutput, tuned: ModelOutput) -> list[RowValues]:
        """Return the figures to report. For any that cannot be given, add to `notes` or `errors`."""
