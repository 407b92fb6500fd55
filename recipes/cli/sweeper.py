"""Sets Hydra's sweeper up to seek the objective, and to go on after a job that fails."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from recipes.config.command import Command
from recipes.config.overrides import to_hydra_value
from recipes.core.errors import RunError, UserError
from recipes.run_folder.objective import Objective, parse_objective

# The keys by which Hydra's sweepers are told their direction, each with its values for (higher, lower) is better.
_DIRECTIONS: dict[str, tuple[Any, Any]] = {
    "hydra.sweeper.direction": ("maximize", "minimize"),  # Optuna
    "hydra.sweeper.optim.maximize": (True, False),  # Nevergrad
    "hydra.sweeper.ax_config.experiment.minimize": (False, True),
    "hydra.sweeper.ax_config.early_stop.minimize": (False, True),
}
_FAILURE_RATE = "hydra.sweeper.max_failure_rate"  # Optuna's, which by default ends a study at its first failure


@dataclass(frozen=True)
class Sweeper:
    """What a sweep needs to know of Hydra's sweeper."""

    objective: Objective
    overrides: tuple[str, ...]  # that set the sweeper up
    searches: bool  # it chooses jobs by the scores of earlier ones
    takes_failures: bool  # a failed job is to raise an error. Other sweepers are handed NaN

    def ends_for_failed_jobs(self, error: BaseException) -> bool:
        """Return whether the sweeper raised this error only because jobs failed, so that it tells the user nothing.

        Optuna's passes on a job's `RunError` if more have failed than the user allows, raises `ValueError` if no trial
        can be called the best, and trips over `Study.stop` if the last trial of a grid fails.
        """
        return self.takes_failures and (isinstance(error, RunError | ValueError) or "Study.stop" in str(error))


def set_up_sweeper(command: Command, config: DictConfig) -> Sweeper:
    """Return the sweep's objective, with the overrides that make the sweeper follow it.

    A direction that the user has given the sweeper holds for a figure of their own. Raise `UserError` if it is the
    wrong one for the objective.
    """
    if "objective" in command.swept_keys:
        raise UserError("objective takes one value for the whole sweep. `report objective=` ranks it again by another.")
    keys = [key for key in _DIRECTIONS if OmegaConf.select(config, key) is not None]
    given = {key: _seeks_higher(config, key) for key in keys if command.sets(key)}
    objective = parse_objective(
        str(config.objective), command.recipe.ranked_by, higher_is_better=next(iter(given.values()), None)
    )

    overrides = []
    for key in keys:
        for_higher, for_lower = _DIRECTIONS[key]
        right = f"{key}={to_hydra_value(for_higher if objective.higher_is_better else for_lower)}"
        if key in given and given[key] != objective.higher_is_better:
            better = "higher" if objective.higher_is_better else "lower"
            raise UserError(
                f"{key} would seek the worst model, since a {better} {objective.name} is better. "
                f"Leave it out, or set {right}, or name another objective=."
            )
        overrides.append(right)

    takes_failures = OmegaConf.select(config, _FAILURE_RATE) is not None
    if takes_failures and not command.sets(_FAILURE_RATE):
        overrides.append(f"{_FAILURE_RATE}=1.0")
    return Sweeper(objective, tuple(overrides), searches=bool(keys), takes_failures=takes_failures)


def _seeks_higher(config: DictConfig, key: str) -> bool:
    """Return whether one of the keys in `_DIRECTIONS` tells the sweeper to seek high scores."""
    value = OmegaConf.select(config, key)
    if isinstance(value, ListConfig) or value not in _DIRECTIONS[key]:
        choices = " or ".join(str(choice).lower() for choice in _DIRECTIONS[key])
        raise UserError(f"{key}={value}: expected {choices}. A sweep has one objective.")
    return value == _DIRECTIONS[key][0]
