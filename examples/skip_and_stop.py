"""A plugin that leaves out rows with an unwanted phrase, and stops training once the loss is low enough.

From the folder that holds this file:

    python -m recipes.sft +plugins.mine._target_=skip_and_stop.SkipAndStop \
        +plugins.mine.phrase=sunlight +plugins.mine.target_loss=1.5
"""

from collections.abc import Iterator
from typing import Any

from tunewright import Config, Plugin, PluginTrainer, Run


class SkipAndStop(Plugin):
    def __init__(self, phrase: str = "As an AI", target_loss: float = 0.5) -> None:
        self.phrase = str(phrase)  # Hydra reads phrase=404 as a number
        self.target_loss = target_loss

    def check(self, config: Config) -> Iterator[str]:
        if self.target_loss <= 0:
            yield f"target_loss={self.target_loss} can never be reached. Give a number above 0."

    def transform_row(self, row: dict[str, Any]) -> dict[str, Any] | None:
        if any(self.phrase in str(value) for value in row.values()):
            return None
        return row

    def attach(self, trainer: PluginTrainer, run: Run) -> None:
        from transformers import TrainerCallback  # imported here, so that a mistake in the command is answered at once

        target_loss = self.target_loss

        class StopAtTarget(TrainerCallback):
            def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
                # Every rank logs the same loss, so all stop at the same step.
                if logs.get("loss", target_loss) < target_loss:
                    control.should_training_stop = True

        trainer.add_callback(StopAtTarget())
