"""Reads a command's overrides against the config files that they choose, and makes of them what Hydra is given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hydra.types import RunMode
from omegaconf import DictConfig

from recipes.config.choices import Choices, ChosenFiles, check_primary_config
from recipes.config.flags import Flags
from recipes.config.hydra_app import HydraApp
from recipes.config.keys import hydra_key_problems
from recipes.config.overrides import check_form, is_sweep, key_of, value_override
from recipes.config.user_keys import UserKeys
from recipes.core.errors import Problems, UserError
from recipes.core.run import Recipe

# A command that sets none of these keys, and takes no option from these groups, trains on the bundled sample.
_DATA_KEYS = ("dataset.path", "dataset.mix", "resume")
_DATA_GROUPS = ("dataset", "experiment")
_PARAMS = "hydra.sweeper.params"


@dataclass(frozen=True)
class Command:
    """A command whose keys have been checked, and what its files say."""

    app: HydraApp
    recipe: Recipe
    flags: Flags
    # In Hydra's grammar. Each that sets a value starts with `++`, since it makes no difference whether a file has it.
    overrides: tuple[str, ...]
    is_sweep: bool
    sweeper_params: tuple[str, ...]  # the entries of `hydra.sweeper.params` that no typed key replaces, as overrides
    user_keys: UserKeys
    files: ChosenFiles

    @property
    def typed_keys(self) -> set[str]:
        return {key_of(override) for override in self.overrides}

    @property
    def fixed_keys(self) -> frozenset[str]:
        """The typed keys that have one value for all jobs."""
        last_overrides = {key_of(override): override for override in self.overrides}
        return frozenset(key for key, override in last_overrides.items() if not is_sweep(override))

    @property
    def swept_keys(self) -> set[str]:
        """The keys that the command or `hydra.sweeper.params` gives several values."""
        return {key_of(override) for override in [*self.sweeper_params, *self.overrides]} - self.fixed_keys

    def refuse_sweep(self) -> None:
        """Raise `UserError` if the command is a sweep, for a caller that takes the settings of one run."""
        if self.is_sweep:
            raise UserError("this takes one run's settings. Leave out -m and hydra.mode=MULTIRUN, or use the command.")

    def sets(self, key: str) -> bool:
        """Return whether the user sets a key, on the command line or in a file."""
        return key in self.typed_keys or key in self.files.set_by_user

    def with_overrides(self, overrides: Sequence[str]) -> Command:
        """Return the command with more overrides, which must be in Hydra's grammar already."""
        return replace(self, overrides=(*self.overrides, *overrides))

    def for_hydra(self) -> list[str]:
        """Return the overrides, with `++` only where a job may lack the key.

        To Hydra, `++key` is another name than `key`, which shows in a sweeper's parameters and in `override_dirname`.
        The sweeper's own parameters go first among the overrides, so that they too need no `+` of the user's.
        """
        overrides = []
        for override in (*self.sweeper_params, *self.overrides):
            may_be_map = "{" in override.replace("${", "")  # whose own keys may be new
            if key_of(override) in self.files.keys_of_every_job and not may_be_map:
                override = override.removeprefix("++")
            overrides.append(override)
        if self.is_sweep and self.sets(_PARAMS):
            overrides.append(f"{_PARAMS}=null")
        return overrides

    def compose(self) -> DictConfig:
        """Return the config with its `hydra` section. In a sweep, each swept key still has its default."""
        return self.app.compose(self.for_hydra(), sweep=self.is_sweep)


def read_command(app: HydraApp, recipe: Recipe, flags: Flags, typed: Sequence[str], *, names_data: bool) -> Command:
    """Check a command's overrides, and return the command. Raise `UserError` with all mistakes of a kind.

    If nothing names data, add the bundled sample, unless `names_data` says that the caller supplies the data.
    """
    check_form(typed)
    if any(key_of(override).startswith(f"{_PARAMS}.") for override in typed):
        typed = [f"{_PARAMS}={{}}", *typed]  # Hydra cannot add a key to it while it is null
    choices = Choices(app, typed)
    if flags.config_name:
        check_primary_config(recipe, flags.config_name, choices.of_every_job.files)
    sweeps, params = _mode_and_sweeper_params(app, flags, choices, typed)
    if params:  # which may choose options too
        choices = Choices(app, [*params, *typed])

    files = choices.files()
    user_keys = UserKeys.of([file.settings for file in files.of_user], [*params, *typed])
    overrides = _checked_overrides(recipe, typed, params, choices, user_keys, sweep=sweeps)
    undone = list(dict.fromkeys(choices.undone_choices(files, user_keys.typed)))
    if undone:
        raise UserError(*undone)
    if not names_data:
        overrides = [*_overrides_for_sample(recipe, user_keys.typed, files), *overrides]

    # The values of the sweeper's parameters are in Hydra's grammar already.
    sweeper_params = [choices.by_typed.get(param, "++" + param.lstrip("+")) for param in params]
    return Command(app, recipe, flags, tuple(overrides), sweeps, tuple(sweeper_params), user_keys, files)


def _mode_and_sweeper_params(
    app: HydraApp, flags: Flags, choices: Choices, typed: Sequence[str]
) -> tuple[bool, list[str]]:
    """Check the typed `hydra.*` keys. Return whether the command is a sweep, and its `hydra.sweeper.params`."""
    hydras_settings = [file.settings for file in choices.of_every_job.files]
    problems = Problems()
    overrides = choices.overrides
    for override in typed:
        key = key_of(override)
        if key.startswith("hydra.") and key != "hydra.searchpath":
            problems.add(hydra_key_problems(key, hydras_settings, adds=override.startswith("+")))
            overrides.append(value_override(override, sweep=True))
    problems.raise_if_any()
    may_set_mode = overrides != choices.overrides or "hydra.mode" in choices.of_every_job.set_by_user()
    if not flags.multirun and not may_set_mode:  # which saves composing the config once more
        return False, []

    hydra = app.compose(overrides, sweep=True).hydra
    if not flags.multirun and hydra.mode != RunMode.MULTIRUN:
        return False, []
    params = hydra.sweeper.get("params") or {}
    typed_keys = {key_of(override) for override in typed}
    return True, [f"{key}={value}" for key, value in params.items() if key_of(key) not in typed_keys]


def _checked_overrides(
    recipe: Recipe,
    typed: Sequence[str],
    sweeper_params: Sequence[str],
    choices: Choices,
    user_keys: UserKeys,
    *,
    sweep: bool,
) -> list[str]:
    """Return the typed overrides in Hydra's grammar. Raise `UserError` for any unknown key, also of the sweeper's."""
    problems = Problems()
    for override in [*typed, *sweeper_params]:
        if not choices.chooses_option(override) and not override.startswith("~"):
            with problems.collecting():
                user_keys.check_typed(recipe, override, choices.group_names)

    overrides = []
    for override in typed:
        if override in choices.by_typed:
            overrides.append(choices.by_typed[override])
            continue
        with problems.collecting():
            is_filled_in = user_keys.are_used_by(override)
            overrides.append(value_override(override, sweep=sweep, is_filled_in=is_filled_in))
    problems.raise_if_any()
    return overrides


def _overrides_for_sample(recipe: Recipe, typed_keys: frozenset[str], files: ChosenFiles) -> list[str]:
    """Return the overrides that choose the bundled sample, or none if the command or a file of any job names data."""
    if not typed_keys.isdisjoint([*_DATA_KEYS, *_DATA_GROUPS]):
        return []
    for defaults in files.all:
        in_files = defaults.set_by_user()
        if any(in_files.get(key) for key in _DATA_KEYS) or any(defaults.choices.get(name) for name in _DATA_GROUPS):
            return []

    taken_keys = {*typed_keys, *files.set_by_user}
    return [
        "dataset=sample",
        *(f"++{override}" for override in recipe.for_sample if key_of(override) not in taken_keys),
    ]
