"""Tune a language model on pairs of a better and a worse reply (DPO).

`recipes.pipeline` checks the config, prepares the pairs and starts the ranks. Each rank then calls `build_trainer`.
The reference is always the model as it was before the first step, be that a base model or an earlier run's result.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from recipes.core.run import Recipe, Run
from recipes.data.row_kinds import PAIRS
from recipes.methods.dpo import settings
from recipes.pipeline import run_as_command

if TYPE_CHECKING:
    from transformers import Trainer


def build_trainer(run: Run) -> Trainer:
    """Load the model, and a second one as the reference only if nothing else can serve, and make their trainer."""
    # Imported here, so that --help and mistakes are answered without loading torch.
    from recipes.methods.dpo.trainer import StepDPOTrainer
    from recipes.training.build import adapted_model, load_model, trainer_arguments

    if settings.precomputes_reference(run.config, run.plan):
        args = trainer_arguments(run, precompute_ref_log_probs=True)
    else:
        args = trainer_arguments(run)
    model = adapted_model(run)
    reference = None
    if not args.precompute_ref_log_probs and not run.config.adapter.enabled:
        reference = load_model(run)
    return StepDPOTrainer(run, model, ref_model=reference, args=args)


RECIPE = Recipe(
    "dpo",
    rows=PAIRS,
    config_class="DPOConfig",
    build_trainer=build_trainer,
    defaults="dpo",
    default_rules=settings.DEFAULT_RULES,
    choices=settings.CHOICES,
    check=settings.check,
    warn=settings.warn,
    averages_over="rows",
    memory=settings.memory,
    score=settings.score,
    takes_images=True,
    ranked_by="reward_accuracy",  # the loss depends on beta
)

if __name__ == "__main__":
    run_as_command(RECIPE)
