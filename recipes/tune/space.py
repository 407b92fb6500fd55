"""The settings that a search varies, the values that it starts from, and the steps between their values."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass

from recipes.core.config import EPOCHS, RATE, Config
from recipes.core.errors import UserError
from recipes.core.run import Run
from recipes.run_folder.earlier_run import Start
from recipes.run_folder.objective import Objective

STEPS = "train.max_steps"
RANK = "adapter.r"
BETA = "train.beta"
NO_KEY = "none"

FACTOR = 3  # between two rates, two lengths and two betas
_RANK_FACTOR = 4


@dataclass(frozen=True)
class Trial:
    """One point of the search."""

    rate: float
    length: float  # in epochs or in steps
    variant: float | None = None  # the rank or beta, if either is searched


@dataclass(frozen=True)
class Space:
    """The keys that are searched, the point that the search starts from, and the point of the default settings."""

    length_key: str
    variant_key: str | None
    start: Trial
    default: Trial

    def rate(self, step: int) -> float:
        """Return the rate that is so many steps above the starting one. Step 0 is the starting rate itself."""
        return _scaled(self.start.rate, FACTOR**step)

    @property
    def lengths(self) -> list[float]:
        """The length of training in each round: a third of the starting length, that length, and three times it."""
        factors = (1 / FACTOR, 1, FACTOR)
        if self.length_key == STEPS:
            return [_whole(self.start.length * factor) for factor in factors]
        return [_scaled(self.start.length, factor) for factor in factors]

    @property
    def other_variants(self) -> list[float]:
        """The ranks or betas to try beside the starting one: a higher one, and then a lower one."""
        start = self.start.variant
        if start is None:
            return []
        if self.variant_key == RANK:
            return [_whole(start * _RANK_FACTOR), _whole(start / _RANK_FACTOR)]
        return [_scaled(start, FACTOR), _scaled(start, 1 / FACTOR)]

    def values(self, trial: Trial) -> dict[str, float]:
        """Return a trial's values by their config keys."""
        values = {RATE: trial.rate, self.length_key: trial.length}
        if self.variant_key and trial.variant is not None:
            values[self.variant_key] = trial.variant
        return values

    def settings(self, trial: Trial) -> dict[str, str]:
        """Return a trial's values as they would be typed."""
        return {key: str(value).removesuffix(".0") for key, value in self.values(trial).items()}


def choose_variant_key(asked: str, start: Start, objective: Objective) -> str | None:
    """Return the key that is searched beside the rate and the length, if any. `asked` is the value of `vary=`."""
    obstacles = {BETA: _obstacle_to_beta(start.config, objective), RANK: _obstacle_to_rank(start)}
    if asked == NO_KEY:
        return None
    if asked not in obstacles:
        return next((key for key, obstacle in obstacles.items() if obstacle is None), None)
    if obstacles[asked]:
        raise UserError(f"vary={asked} cannot be searched, since {obstacles[asked]}. Leave it out.")
    return asked


def searched_keys(variant_key: str | None) -> set[str]:
    """Return the keys that a search sets."""
    keys = {RATE, EPOCHS, STEPS}
    if variant_key:
        keys.add(variant_key)
    return keys


def make_space(asked: Config, given: Collection[str], default: Run, variant_key: str | None) -> Space:
    """Return the space of a search. It starts from the `given` keys' values in `asked`, and else from the default's."""
    if asked.train.max_steps > 0:
        length_key = STEPS
        default_length: float = default.steps
    else:
        length_key = EPOCHS
        default_length = _epochs_of(default)

    def starting_value(key: str, default_value: float) -> float:
        if key in given:
            return _value_of(asked, key)
        return default_value

    default_rate = default.config.learning_rate
    rate = starting_value(RATE, default_rate)
    if rate == 0:
        raise UserError(f"{RATE}=0 learns nothing, and nor do its multiples. Give a higher one, or leave it out.")

    default_variant = None
    variant = None
    if variant_key:
        default_variant = _value_of(default.config, variant_key)
        variant = starting_value(variant_key, default_variant)
    start = Trial(rate, starting_value(length_key, default_length), variant)
    return Space(length_key, variant_key, start, Trial(default_rate, default_length, default_variant))


def _obstacle_to_beta(config: Config, objective: Objective) -> str | None:
    """Return why beta cannot be searched, or None if it can."""
    if not config.trainer_settings.get("beta"):
        return "this run has no beta"
    if objective.name != "reward_accuracy":
        return "only objective=reward_accuracy can compare runs with different betas"
    return None


def _obstacle_to_rank(start: Start) -> str | None:
    """Return why the adapter's rank cannot be searched, or None if it can."""
    if not start.config.adapter.enabled:
        return "this run has no adapter"
    if start.adapter:
        return "this run continues an adapter, which keeps its rank"
    return None


def _epochs_of(run: Run) -> float:
    """Return a run's length in epochs, also where it is given in steps."""
    if run.config.train.max_steps > 0:
        return run.steps / run.steps_per_epoch
    return run.config.train.num_train_epochs


def _value_of(config: Config, key: str) -> float:
    value: float = functools.reduce(getattr, key.split("."), config)  # type: ignore[assignment]
    return value


def _scaled(value: float, factor: float) -> float:
    """Return a value times a factor, rounded to two digits. A factor of 1 leaves the value as it is."""
    if factor == 1:
        return value
    return float(f"{value * factor:.2g}")


def _whole(value: float) -> int:
    return max(1, round(value))
