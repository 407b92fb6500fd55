"""Teach a language model the distribution of a larger one (distillation).

Each rank holds the whole teacher. TRL compares the two heads a few tokens at a time, so no whole logits are held.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from recipes.core.run import Recipe, Run
from recipes.data.row_kinds import COMPLETIONS_OR_PROMPTS
from recipes.methods.distill import settings
from recipes.pipeline import run_as_command

if TYPE_CHECKING:
    from transformers import Trainer


def build_trainer(run: Run) -> Trainer:
    """Load the student, and make the trainer, which loads the teacher."""
    # Imported here, so that --help and mistakes are answered without loading torch.
    from recipes.methods.distill.trainer import StepDistillationTrainer
    from recipes.training.build import adapted_model, trainer_arguments

    args = trainer_arguments(run)
    return StepDistillationTrainer(run, adapted_model(run), args)


RECIPE = Recipe(
    "distill",
    rows=COMPLETIONS_OR_PROMPTS,
    config_class="DistillationConfig",
    build_trainer=build_trainer,
    defaults="distill",
    own_keys=("teacher", "train.max_completion_length"),
    check=settings.check,
    settle=settings.settle_replies,
    memory=settings.memory,
    for_sample=("teacher.name=HuggingFaceTB/SmolLM2-360M-Instruct", "train.num_train_epochs=2"),
    without={"padding-free": "TRL's distillation calls the layers by itself"},
)

if __name__ == "__main__":
    run_as_command(RECIPE)
