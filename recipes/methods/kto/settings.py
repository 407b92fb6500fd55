"""KTO's settings: their defaults and checks, the weights of the two labels, and a held-out row's loss under them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from recipes.core.config import Config
from recipes.core.defaults import DefaultRules, Length
from recipes.core.rows import Scored
from recipes.core.run import BaseModel, MemoryNeeds, Plan, PreparedData
from recipes.data.row_kinds.labelled import is_good
from recipes.methods.checks import beta_problems, reference_problems

DEFAULT_RULES = DefaultRules(
    learning_rate=4e-5,
    smallest_batch_size=8,  # the KL term is estimated from a step's rows
    length=Length(wanted_steps=100, most_epochs=3, for_what="rated replies"),
    large_file_exponent=0.5,
)
CHOICES = {"loss_type": ("kto", "apo_zero_unpaired"), "train_sampling_strategy": ("sequential",)}
_GOOD_WEIGHT = "desirable_weight"
_BAD_WEIGHT = "undesirable_weight"


def check(config: Config) -> Iterator[str]:
    """Yield what is wrong with the config for KTO, each problem with its fix."""
    settings = config.trainer_settings
    yield from reference_problems(config)
    yield from beta_problems(config)
    for name in (_GOOD_WEIGHT, _BAD_WEIGHT):
        if not settings.get(name, 1) >= 0:
            yield f"train.{name}={settings[name]}: expected a number, 0 or more."
    if config.train.batch_size < 2 and settings["loss_type"] == "kto":
        yield "train.batch_size=1 leaves the KL term no other row. Raise it; train.micro_batch_size=1 saves memory."
    for name in ("precompute_ref_log_probs", "sync_ref_model"):
        if settings.get(name):
            reason = "the KL term needs the first model at every step"
            yield f"train.{name} is not supported, since {reason}. Leave it out."


def balance_labels(config: Config, model: BaseModel, data: PreparedData) -> tuple[Config, PreparedData]:
    """Weight the rarer label so that both count alike, unless the user gave a weight. Warn if there is only one."""
    good = sum(label for (label,) in data.train["label"])
    bad = len(data.train) - good
    note = f"labels: {good:,} good and {bad:,} bad"
    if not (good and bad):
        warning = _one_label_warning(are_good=bool(good))
        return config, data.with_note(note).with_warnings([warning])

    if _GOOD_WEIGHT not in config.trainer_settings and _BAD_WEIGHT not in config.trainer_settings:
        most = max(good, bad)
        config = config.with_values(
            {f"train.{_GOOD_WEIGHT}": round(most / good, 3), f"train.{_BAD_WEIGHT}": round(most / bad, 3)}
        )
    weights = [f"train.{name}={config.trainer_settings.get(name, 1):g}" for name in (_GOOD_WEIGHT, _BAD_WEIGHT)]
    return config, data.with_note(f"{note}, with {' and '.join(weights)}")


def memory(config: Config, plan: Plan) -> MemoryNeeds:
    """Return what KTO holds beside the model: a reference, which the KL term needs at every step."""
    return MemoryNeeds(reference=True)


def score(settings: Mapping[str, Any], row: Sequence[Scored], of_reference: Sequence[Scored]) -> dict[str, float]:
    """Return a held-out row's loss and reward, for `evaluate`. As in the trainer, a held-out row has no KL term."""
    reward = settings["beta"] * float(row[0].log_probs.sum() - of_reference[0].log_probs.sum())
    if is_good(row[0].sequence):
        return {"loss": settings[_GOOD_WEIGHT] * _one_minus_sigmoid(reward), "good_reward": reward}
    return {"loss": settings[_BAD_WEIGHT] * _one_minus_sigmoid(-reward), "bad_reward": reward}


def _one_minus_sigmoid(value: float) -> float:
    """Return 1 - sigmoid(value), through tanh, which cannot overflow."""
    return (1 - math.tanh(value / 2)) / 2


def _one_label_warning(*, are_good: bool) -> str:
    """Return the warning for training rows that all have the same label."""
    if are_good:
        trouble = "good. KTO then only pushes these replies up, and SFT learns them better"
    else:
        trouble = "bad. KTO then pushes these replies down and nothing up, which soon spoils the model's language"
    return f"every training row is {trouble}. Add rows of the other label."
