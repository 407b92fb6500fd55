"""TRL's SFT trainer, in exact steps."""

from trl import SFTTrainer

from recipes.training.step_trainer import StepTrainer


class StepSFTTrainer(StepTrainer, SFTTrainer):
    pass
