"""Tune a language model on replies that are marked good or bad (KTO).

The reference is always the model as it was before the first step, be that a base model or an earlier run's result.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from recipes.core.run import Recipe, Run
from recipes.data.row_kinds import LABELLED
from recipes.methods.kto import settings
from recipes.pipeline import run_as_command

if TYPE_CHECKING:
    from transformers import Trainer


def build_trainer(run: Run) -> Trainer:
    """Load the model and its reference, and make their trainer."""
    # Imported here, so that --help and mistakes are answered without loading torch.
    from recipes.methods.kto.trainer import StepKTOTrainer
    from recipes.training.build import adapted_model, load_reference, trainer_arguments

    args = trainer_arguments(run)
    model = adapted_model(run)
    return StepKTOTrainer(run, model, ref_model=load_reference(run), args=args)


RECIPE = Recipe(
    "kto",
    rows=LABELLED,
    config_class="KTOConfig",
    build_trainer=build_trainer,
    defaults="kto",
    default_rules=settings.DEFAULT_RULES,
    choices=settings.CHOICES,
    check=settings.check,
    settle=settings.balance_labels,
    memory=settings.memory,
    score=settings.score,
)

if __name__ == "__main__":
    run_as_command(RECIPE)
