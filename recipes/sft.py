"""Fine-tune a language model on examples (SFT).

`recipes.pipeline` checks the config, prepares the rows and starts the ranks. Each rank then calls `build_trainer`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from recipes.core.config import Config
from recipes.core.run import Recipe, Run
from recipes.data.row_kinds import COMPLETIONS
from recipes.pipeline import run_as_command

if TYPE_CHECKING:
    from transformers import Trainer


def build_trainer(run: Run) -> Trainer:
    """Load the model, and make TRL's trainer for it, with our exact steps."""
    # Imported here, so that --help and mistakes are answered without loading torch.
    from trl import SFTTrainer

    from recipes.training.build import adapted_model, trainer_arguments
    from recipes.training.step_trainer import StepTrainer

    class StepSFTTrainer(StepTrainer, SFTTrainer):
        pass

    # The rows are tokenized, labelled and packed already.
    args = trainer_arguments(run, dataset_kwargs={"skip_prepare_dataset": True})
    return StepSFTTrainer(run, adapted_model(run), args=args)


def warn(config: Config) -> Iterator[str]:
    """Yield a warning for packing that changes what is learnt."""
    settings = config.trainer_settings
    if settings.get("packing") and settings.get("packing_strategy") == "wrapped":
        yield "wrapped packing cuts rows in two and lets them attend to each other. The default, bfd, does neither."


RECIPE = Recipe(
    "sft",
    rows=COMPLETIONS,
    config_class="SFTConfig",
    build_trainer=build_trainer,
    defaults="sft",
    choices={"loss_type": ("nll", "dft", "chunked_nll"), "packing_strategy": ("bfd", "bfd_split", "wrapped")},
    warn=warn,
    takes_images=True,
    next_step=("dpo", "Or tune it on preferences, adding dataset.path=FILE for pairs of your own:"),
)

if __name__ == "__main__":
    run_as_command(RECIPE)
