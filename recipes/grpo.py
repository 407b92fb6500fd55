"""Tune a language model on its own replies, by rewards that a program gives them (GRPO).

Each of a step's prompts gets a group of replies, and those that beat their group's mean become likelier.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from recipes.core.run import Recipe, Run
from recipes.data.row_kinds import PROMPTS
from recipes.methods.grpo import settings
from recipes.pipeline import run_as_command

if TYPE_CHECKING:
    from transformers import Trainer


def build_trainer(run: Run) -> Trainer:
    """Load the model, and its reference if the loss has a KL term, and make their trainer."""
    # Imported here, so that --help and mistakes are answered without loading torch.
    from recipes.methods.grpo.trainer import StepGRPOTrainer
    from recipes.training.build import adapted_model, load_reference, trainer_arguments

    args = trainer_arguments(run)
    model = adapted_model(run)
    reference = load_reference(run) if args.beta else None
    return StepGRPOTrainer(run, model, reference, args)


RECIPE = Recipe(
    "grpo",
    rows=PROMPTS,
    config_class="GRPOConfig",
    build_trainer=build_trainer,
    defaults="grpo",
    default_rules=settings.DEFAULT_RULES,
    choices=settings.CHOICES,
    own_keys=("rewards", "train.max_completion_length"),
    arguments=settings.arguments,
    check=settings.check,
    settle=settings.check_rows,
    memory=settings.memory,
    for_sample=("rewards=[length:16]", "train.max_completion_length=48", "train.learning_rate=2e-4"),
)

if __name__ == "__main__":
    run_as_command(RECIPE)
