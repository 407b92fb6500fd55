"""The reference of DPO, KTO or GRPO: the model as it was before the first step."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from recipes.compat.adapters import ReferenceSwitch
from recipes.core.errors import UserError
from recipes.core.rows import Row
from recipes.core.run import Run
from recipes.run_folder.durable import write_whole
from recipes.training.scoring import Scorer, TokenScores

Key = TypeVar("Key")
Score = TypeVar("Score")


class Reference:
    """A frozen copy of the model, or else the model itself with its adapter turned back to the start."""

    def __init__(self, model: torch.nn.Module, frozen_copy: torch.nn.Module | None) -> None:
        self._model = model
        self._frozen_copy = frozen_copy

    @classmethod
    def of(cls, run: Run, model: torch.nn.Module, frozen_copy: torch.nn.Module | None) -> Reference:
        """Return a run's reference, or raise `UserError` if nothing holds the weights that the run began with."""
        adapters = getattr(model, "peft_config", {})
        if frozen_copy is None and "ref" not in adapters and not (adapters and _has_neutral_new_adapter(run)):
            raise UserError(
                f"the recipe {run.recipe.name} asks for the model as it began, but its trainer keeps no reference. "
                "Train a new adapter=lora on a whole model, or build the recipe on a trainer of TRL's that keeps one."
            )
        return cls(model, frozen_copy)

    def score(self, scorer: Scorer, sequences: Sequence[Row]) -> list[TokenScores]:
        """Return the reference's scores of these sequences. `scorer` is that of the model in training."""
        with self.scoring(scorer) as of_reference:
            return of_reference.score(sequences)

    @contextmanager
    def scoring(self, scorer: Scorer) -> Iterator[Scorer]:
        """Yield a scorer that asks the reference, given that of the model in training."""
        if self._frozen_copy is not None:
            yield dataclasses.replace(scorer, model=self._frozen_copy)
            return
        with self._switch.as_reference():
            yield scorer

    @functools.cached_property
    def _switch(self) -> ReferenceSwitch:
        return ReferenceSwitch(self._model)


class ReferenceScores(dict[Key, Score], Generic[Key, Score]):
    """The reference's score of each row that it has seen, kept in a file so that a continued run has the same.

    Computed again beside other rows, the scores would differ in their last digits.
    """

    def __init__(self, file_name: str) -> None:
        super().__init__()
        self.file_name = file_name

    def save(self, folder: Path) -> None:
        """Write the scores to their file in this folder."""
        write_whole(folder / self.file_name, json.dumps(list(self.items())))

    def load(self, folder: Path) -> None:
        """Add the scores from their file in this folder. Without the file, the rows are simply scored again."""
        file = folder / self.file_name
        if file.exists():
            self.update(json.loads(file.read_bytes()))


def settle_reference_adapter(run: Run, model: Any, *, is_needed: bool = True) -> None:
    """Delete or complete the frozen copy of the adapter that TRL's trainer has added as the reference.

    A new adapter changes nothing, so turning it off gives the same reference, and faster.
    """
    if "ref" not in getattr(model, "peft_config", ()):
        return
    if _has_neutral_new_adapter(run) or not is_needed:
        model.delete_adapter("ref")
        return
    for name, weight in model.named_parameters():  # TRL's copy misses what belongs to the embeddings
        if name.endswith(".default"):
            model.get_parameter(f"{name.removesuffix('default')}ref").data.copy_(weight.data)


def _has_neutral_new_adapter(run: Run) -> bool:
    """Return whether the run begins with an adapter that changes nothing, so that it begins as the base model."""
    return run.model.adapter is None and run.config.adapter.starts_neutral
