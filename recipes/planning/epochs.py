"""How long a run is, where its command does not say."""

from __future__ import annotations

import math
from dataclasses import replace

from recipes.core.config import Config
from recipes.core.run import PreparedData

_STEPS_FOR_CLASSES, _MOST_EPOCHS = 100, 10


def with_enough_steps(config: Config, data: PreparedData) -> tuple[Config, PreparedData]:
    """One epoch of a small table of labels is too few steps to stop a chat model from chatting."""
    is_table = data.audit.format == "text_label" or config.dataset.completion
    is_chosen = config.resume or config.given & {"train.num_train_epochs", "train.max_steps"}
    if (
        not (data.classes and is_table)
        or is_chosen
        or (config.train.num_train_epochs, config.train.max_steps) != (1, -1)
    ):
        return config, data
    steps = config.steps(len(data.train))
    if (epochs := min(_MOST_EPOCHS, math.ceil(_STEPS_FOR_CLASSES / steps))) == 1:
        return config, data
    note = f"{epochs} epochs, as one is only {steps} steps, too few to learn labels; train.num_train_epochs sets it"
    train = config.train.model_copy(update={"num_train_epochs": float(epochs)})
    return config.model_copy(update={"train": train}), replace(data, notes=(*data.notes, note))
