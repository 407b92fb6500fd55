"""Chooses the batch size, the epochs and the learning rate that a config leaves at `auto`.

They follow from the method's `DefaultRules`, the number of rows, the model's width and the adapter. The hardware and
the file's format play no part. docs/defaults.md has the evidence for each rule.
"""

from __future__ import annotations

import math

from recipes.core.config import BATCH_SIZE, EPOCHS, RATE, RATE_OF_ADAPTER, RATE_OF_FULL, AdapterConfig, Config
from recipes.core.defaults import FULL_SHARE_OF_RATE, USUAL_ALPHA, USUAL_WIDTH, DefaultRules, Length
from recipes.core.run import BaseModel, Choice, PreparedData

_LARGEST_WIDTH_FACTOR = 2.5  # SFT's rate is then 1e-3. At 3e-3, LoRA diverges on most models


def with_auto_settings(config: Config, rules: DefaultRules, model: BaseModel, data: PreparedData) -> Config:
    """Return the config with a value and a reason for each setting that it left at `auto`.

    Each choice takes the earlier ones as they turned out, so a batch size that the user gives changes the epochs.
    """
    length = rules.length_for_exact_replies if data.has_exact_replies else rules.length
    reasons = dict(config.reasons)

    if BATCH_SIZE in config.automatic:
        batch_size = _choose_batch_size(rules, length, len(data.train))
        config = config.with_values({BATCH_SIZE: batch_size.value})
        reasons[BATCH_SIZE] = batch_size.reason
    steps_per_epoch = config.steps_per_epoch(len(data.train))

    if EPOCHS in config.automatic and config.train.max_steps < 0:
        epochs = _choose_epochs(rules, length, data, steps_per_epoch)
        config = config.with_values({EPOCHS: epochs.value})
        reasons[EPOCHS] = epochs.reason

    rate_key = RATE_OF_ADAPTER if config.adapter.enabled else RATE_OF_FULL
    if rate_key in config.automatic:
        rate = _choose_learning_rate(rules, model, config, steps_per_epoch)
        config = config.with_values({rate_key: rate.value})
        if config.train.learning_rate == "auto":
            reasons[RATE] = rate.reason
    return config.with_values({"reasons": reasons})


def _choose_batch_size(rules: DefaultRules, length: Length, rows: int) -> Choice[int]:
    """Return the method's batch size, halved until one epoch has the wanted steps or the smallest size is reached.

    A smaller batch gives more steps without more epochs.
    """
    size = rules.batch_size
    while size > rules.smallest_batch_size and math.ceil(rows / size) < length.wanted_steps:
        size = max(size // 2, rules.smallest_batch_size)
    if size == rules.batch_size:
        return Choice(size, "the usual size")
    return Choice(size, f"lowered from the usual {rules.batch_size}, which would give few steps")


def _choose_epochs(rules: DefaultRules, length: Length, data: PreparedData, steps_per_epoch: int) -> Choice[float]:
    """Return the number of epochs that comes nearest to the wanted steps.

    A large file gets one epoch, unless it has labels and the user's batch size leaves too few steps to learn them.
    """
    if len(data.prompts.train) >= rules.rows_of_a_large_file:
        if not data.classes:
            return Choice(1.0, f"a file of {rules.rows_of_a_large_file:,} rows or more gets one epoch")
        length = Length(rules.length.wanted_steps, length.most_epochs, "a large file of labels")
    epochs = max(1, round(length.wanted_steps / steps_per_epoch))
    if epochs > length.most_epochs:
        return Choice(float(length.most_epochs), f"the most for {length.for_what}; more would overfit so few rows")
    return Choice(float(epochs), f"the nearest to the {length.wanted_steps} steps wanted for {length.for_what}")


def _choose_learning_rate(rules: DefaultRules, model: BaseModel, config: Config, steps_per_epoch: int) -> Choice[float]:
    """Return the method's learning rate, scaled to the model, the adapter and the steps of one epoch.

    The run's own length plays no part, so an unfinished run can be made longer and keep its rate.
    """
    width = model.hidden_size or USUAL_WIDTH
    # Each factor of the rate, under the words that explain it to the user.
    factors = {f"a hidden size of {width:,}": min(_LARGEST_WIDTH_FACTOR, math.sqrt(USUAL_WIDTH / width))}
    if config.adapter.enabled:
        factors["the adapter's larger scale"] = min(1.0, math.sqrt(USUAL_ALPHA / _equivalent_alpha(config.adapter)))
    else:
        factors["training all weights"] = FULL_SHARE_OF_RATE
    share_of_an_epoch = min(1.0, rules.length.wanted_steps / steps_per_epoch)
    factors[f"a long epoch, of {steps_per_epoch:,} steps"] = share_of_an_epoch**rules.large_file_exponent
    factors.update(rules.rate_factors(config.trainer_settings))

    rate = rules.learning_rate * math.prod(factors.values())
    reasons = [f"the usual {rules.learning_rate:g}"]
    for cause, factor in factors.items():
        rounded_factor = f"{factor:.2g}"
        if rounded_factor != "1":
            reasons.append(f"times {rounded_factor} for {cause}")
    return Choice(float(f"{rate:.2g}"), ", ".join(reasons))


def _equivalent_alpha(adapter: AdapterConfig) -> float:
    """Return the alpha with which plain LoRA would scale its update as this adapter does."""
    if adapter.passed_on.get("use_rslora"):
        return adapter.alpha * math.sqrt(adapter.r)
    return adapter.alpha
