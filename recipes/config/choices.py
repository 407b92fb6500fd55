"""Finds which config files a command chooses: ours, and the user's own groups and primary config."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from recipes.config.hydra_app import RECIPE_ENTRY, ConfigFile, DefaultsList, HydraApp
from recipes.config.keys import GROUPS, top_level_names
from recipes.config.overrides import check_group_option, is_sweep, key_of
from recipes.core.config import RECIPES
from recipes.core.errors import Problems, UserError
from recipes.core.run import Recipe

_EXPERIMENT = "experiment"
_SHARED_DEFAULTS = "common"  # the first of our files in every recipe


class Choices:
    """The options that a command takes from config groups, and the files that Hydra merges for them."""

    def __init__(self, app: HydraApp, typed: Sequence[str]) -> None:
        self._app = app
        self._search_path = [override.lstrip("+") for override in typed if key_of(override) == "hydra.searchpath"]
        our_names = {*top_level_names(), *GROUPS}
        names_only_ours = all(key_of(override).partition(".")[0] in our_names for override in typed)
        self._needs_files = not (app.has_only_our_files and names_only_ours)
        self._is_group: Callable[[str], bool] = app.groups(self._search_path)
        # Each typed override that chooses an option, with the prefix that Hydra needs.
        self.by_typed = self._with_prefixes([override for override in typed if self.chooses_option(override)])
        self.of_every_job = self._defaults_list(self.overrides)  # a swept group has its default here

    @property
    def overrides(self) -> list[str]:
        """The overrides that decide which files Hydra finds and takes."""
        return [*self._search_path, *self.by_typed.values()]

    @functools.cached_property
    def group_names(self) -> list[str]:
        return self._app.top_level_groups()

    def chooses_option(self, override: str) -> bool:
        """Return whether an override names a config group. A map for such a name sets keys, as Hydra has it."""
        group = key_of(override).partition("@")[0]
        is_map = override.partition("=")[2].startswith("{") and group not in GROUPS
        return self._is_group(group) and not is_map

    def of_each_swept_option(self, sweeper_params: Sequence[str]) -> Iterator[DefaultsList]:
        """Yield the defaults list for each option of each swept group, with any other swept group at its default."""
        for override in [*sweeper_params, *self.overrides]:
            if not self.chooses_option(override) or not is_sweep(override):
                continue
            for (option,) in self._app.combinations([override]):
                yield self._defaults_list([*self.overrides, option])

    def _defaults_list(self, overrides: Sequence[str]) -> DefaultsList:
        """Return the files that the overrides choose. Read none for a command with only our keys and files."""
        if self._needs_files:
            return self._app.defaults_list(overrides)
        return DefaultsList(files=[], choices={})

    def _with_prefixes(self, typed: Sequence[str]) -> dict[str, str]:
        """Return each override of a group with a `+` if the defaults list lacks the group, and else without one.

        So `logger=quiet` and `+logger=quiet` both work. The experiment is taken first, since it may list more groups.
        """
        problems = Problems()
        for override in typed:
            with problems.collecting():
                check_group_option(override)
        problems.raise_if_any()

        prefixed: dict[str, str] = {}
        for override in sorted(typed, key=lambda override: key_of(override) != _EXPERIMENT):
            if override.startswith("~"):
                prefixed[override] = override
            elif self._is_listed(key_of(override), list(prefixed.values())):
                prefixed[override] = override.lstrip("+")
            else:
                prefixed[override] = "+" + override.lstrip("+")
        return {override: prefixed[override] for override in typed}

    def _is_listed(self, group: str, earlier: Sequence[str]) -> bool:
        """Return whether the defaults list has an entry for a group, once the `earlier` overrides are applied."""
        if group in GROUPS and group != _EXPERIMENT:  # conf/groups.yaml lists these
            return True
        return group in self._defaults_list([*self._search_path, *earlier]).choices


def set_by_user(defaults: DefaultsList) -> dict[str, Any]:
    """Return what the user's files in a defaults list set, by dotted keys. A later file has the last word."""
    settings: dict[str, Any] = {}
    for file in defaults.files:
        if file.is_users:
            settings.update(file.settings)
    return settings


def check_primary_config(recipe: Recipe, name: str, files: Sequence[ConfigFile]) -> None:
    """Raise `UserError` unless the user's primary config takes this recipe's defaults, ahead of its own settings."""
    names = [file.name for file in files]
    fix = f"Make `- {RECIPE_ENTRY}` the first entry of its `defaults:`, which stands for any recipe."
    for other in RECIPES:
        if other in names and other != recipe.defaults:
            hint = f"A preview or plan takes recipe={other}."
            raise UserError(f"{name}.yaml takes the defaults of {other}, but this is {recipe.name}. {hint}\n{fix}")
    if RECIPE_ENTRY not in names and recipe.defaults not in names:
        raise UserError(f"{name}.yaml lacks the defaults of {recipe.name}. {fix}")

    for file in files[: names.index(_SHARED_DEFAULTS)]:
        is_hydras_option = file.name.count("/") > 1 and file.name.startswith("hydra/")  # these always come first
        overwritten = sorted(file.settings.keys() & {*top_level_names(), "hydra"})
        if file.is_users and overwritten and not is_hydras_option:
            raise UserError(
                f"{file.name}.yaml sets {', '.join(overwritten)}, but the defaults of {recipe.name} come after it in "
                f"{name}.yaml and would overwrite that. {fix}"
            )
