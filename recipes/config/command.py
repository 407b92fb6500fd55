"""Reads a command's overrides against the config files that they choose, and makes of them what Hydra is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig

from recipes.config.choices import Choices, check_primary_config, set_by_user
from recipes.config.flags import Flags
from recipes.config.hydra_app import ConfigFile, DefaultsList, HydraApp
from recipes.config.keys import hydra_key_problem
from recipes.config.overrides import check_form, is_sweep, key_of, value_override
from recipes.config.user_keys import UserKeys
from recipes.core.errors import Problems, UserError
from recipes.core.run import Recipe

# A command that sets none of these keys, and takes no option from these groups, trains on the bundled sample.
_DATA_KEYS = ("dataset.path", "dataset.mix", "resume")
_PARAMS = "hydra.sweeper.params"
_DATA_GROUPS = ("dataset", "experiment")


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
    users_files: tuple[ConfigFile, ...]  # that any job takes
    set_in_files: Mapping[str, Any]  # what the user's files set for every job, by dotted keys
    files_of_some_jobs: tuple[ConfigFile, ...]  # those that a swept group brings
    keys_of_every_job: frozenset[str]  # that a file of ours or the user's has, whichever job it is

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
        return key in self.typed_keys or key in self.set_in_files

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
            if key_of(override) in self.keys_of_every_job and not may_be_map:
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

    shared = choices.of_every_job
    variants = [shared, *choices.of_each_swept_option()]
    users_files = {file.name: file for variant in variants for file in variant.files if file.is_users}
    user_keys = UserKeys.of([file.settings for file in users_files.values()], [*params, *typed])
    overrides = _checked_overrides(recipe, typed, params, choices, user_keys, sweep=sweeps)

    set_in_files = set_by_user(shared)
    typed_keys = {key_of(override) for override in [*params, *typed]}
    if not names_data and not _names_data(typed_keys, variants):
        for_sample = [
            override for override in recipe.for_sample if key_of(override) not in {*typed_keys, *set_in_files}
        ]
        overrides = ["dataset=sample", *(f"++{override}" for override in for_sample), *overrides]

    return Command(
        app=app,
        recipe=recipe,
        flags=flags,
        overrides=tuple(overrides),
        is_sweep=sweeps,
        sweeper_params=tuple(choices.by_typed.get(param, _adding(param)) for param in params),
        user_keys=user_keys,
        users_files=tuple(users_files.values()),
        set_in_files=set_in_files,
        files_of_some_jobs=tuple(file for file in users_files.values() if file not in shared.files),
        keys_of_every_job=frozenset(set.intersection(*(variant.keys() for variant in variants))),
    )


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
            problems.add(hydra_key_problem(key, hydras_settings, adds=override.startswith("+")))
            overrides.append(value_override(override, sweep=True))
    problems.raise_if_any()
    if not flags.multirun and overrides == choices.overrides and "hydra.mode" not in set_by_user(choices.of_every_job):
        return False, []

    hydra = app.compose(overrides, sweep=True).hydra
    if not flags.multirun and hydra.mode != RunMode.MULTIRUN:
        return False, []
    params = hydra.sweeper.get("params") or {}
    typed_keys = {key_of(override) for override in typed}
    return True, [f"{key}={value}" for key, value in params.items() if key_of(key) not in typed_keys]


def _adding(param: str) -> str:
    """Return a parameter of the sweeper's with `++`. Its value is in Hydra's grammar already."""
    return "++" + param.lstrip("+")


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


def _names_data(typed_keys: set[str], variants: Sequence[DefaultsList]) -> bool:
    """Return whether the command, or a file that any of its jobs takes, names data."""
    if not typed_keys.isdisjoint([*_DATA_KEYS, *_DATA_GROUPS]):
        return True
    for variant in variants:
        in_files = set_by_user(variant)
        if any(in_files.get(key) for key in _DATA_KEYS) or any(variant.choices.get(name) for name in _DATA_GROUPS):
            return True
    return False
