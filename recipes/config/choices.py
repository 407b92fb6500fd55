"""Finds which config files a command chooses: ours, and the user's own groups and primary config."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.errors import ConfigCompositionException

from recipes.config.hydra_app import RECIPE_CONFIG, ConfigFile, DefaultsList, HydraApp
from recipes.config.keys import GROUPS, is_in_our_sections, top_level_names
from recipes.config.overrides import check_group_option, is_sweep, key_of
from recipes.core.config import RECIPES
from recipes.core.errors import Problems, UserError
from recipes.core.run import Recipe

_EXPERIMENT = "experiment"
_RECIPE_ENTRY = "tunewright"  # in conf/
# For each of our groups, the key that says which model, data or method a preset stands for.
_IDENTITIES = {
    "model": "model.name",
    "dataset": "dataset.path",
    "adapter": "adapter.name",
    "quantization": "quantization.name",
    "parallel": "parallel.name",
}
# Hydra's words for an override that lacks its `+`, and for one that has a `+` too many.
_UNLISTED_GROUP = re.compile(r"Could not override '(.+?)'\. No match in the defaults list")
_LISTED_GROUP = re.compile(r"Multiple values for (\S+)\. |(\S+) appears more than once")
_SHARED_DEFAULTS = "common"  # the first of our files in every recipe


@dataclass(frozen=True)
class ChosenFiles:
    """The files of a command's jobs."""

    shared: DefaultsList  # with each swept group at its default
    for_swept_options: tuple[DefaultsList, ...]  # one for each option of each swept group

    @property
    def all(self) -> tuple[DefaultsList, ...]:
        return (self.shared, *self.for_swept_options)

    @functools.cached_property
    def of_user(self) -> tuple[ConfigFile, ...]:
        """The user's files that any job takes, each once."""
        by_name = {file.name: file for defaults in self.all for file in defaults.files if file.is_users}
        return tuple(by_name.values())

    @functools.cached_property
    def set_by_user(self) -> dict[str, Any]:
        """What the user's files set for all jobs, by dotted keys."""
        return self.shared.set_by_user()

    @functools.cached_property
    def keys_of_every_job(self) -> set[str]:
        """The keys that a file of ours or of the user's has, whichever job it is."""
        return set.intersection(*(defaults.keys() for defaults in self.all))


class Choices:
    """The options that a command takes from config groups, and the files that Hydra merges for them."""

    def __init__(self, app: HydraApp, typed: Sequence[str]) -> None:
        self._app = app
        self._search_path = [override.lstrip("+") for override in typed if key_of(override) == "hydra.searchpath"]
        names_only_ours = all(is_in_our_sections(key_of(override)) for override in typed)
        self._needs_files = not (app.has_only_our_files and names_only_ours)
        self._read_lists: dict[tuple[str, ...], DefaultsList] = {}  # by overrides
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

    def files(self) -> ChosenFiles:
        """Return the files that all jobs share, and those for each swept option."""
        for_swept_options = []
        for override in filter(is_sweep, self.by_typed.values()):
            for (option,) in self._app.combinations([override]):
                for_swept_options.append(self._defaults_list([*self.overrides, option]))
        return ChosenFiles(self.of_every_job, tuple(for_swept_options))

    def undone_choices(self, files: ChosenFiles, typed_keys: Container[str]) -> Iterator[str]:
        """Yield a problem for each preset that the command chooses, and that a later file of the user's would undo.

        Hydra merges our groups first. So `model=qwen3_8b` would lose to a `model.name` in a primary config. A file that
        both chooses a preset and names a local copy of its model is no such case.
        """
        if not files.of_user:
            return
        unchosen = self._defaults_list(self._search_path)
        for defaults, (group, key) in itertools.product(files.all, _IDENTITIES.items()):
            option = defaults.choices.get(group)
            setting = [file for file in defaults.files if key in file.settings]
            preset = next((file for file in setting if file.name == f"{group}/{option}"), None)
            if preset is None or key in typed_keys:
                continue

            last = setting[-1]
            is_overwritten = last.is_users and last.settings[key] != preset.settings[key]
            is_changed_by_other_file = option != unchosen.choices.get(group) and last in unchosen.files
            if is_overwritten and (group in typed_keys or is_changed_by_other_file):
                yield (
                    f"{last.name}.yaml sets {key}={last.settings[key]}, which would undo {group}={option}. "
                    f"Add the {key}= that you mean, or move that setting into a preset of your own in conf/{group}/."
                )

    def _defaults_list(self, overrides: Sequence[str]) -> DefaultsList:
        """Return the files that the overrides choose. Read none for a command with only our keys and files."""
        if not self._needs_files:
            return DefaultsList(files=[], choices={})
        if tuple(overrides) not in self._read_lists:
            self._read_lists[tuple(overrides)] = self._app.defaults_list(overrides)
        return self._read_lists[tuple(overrides)]

    def _with_prefixes(self, typed: Sequence[str]) -> dict[str, str]:
        """Return each override of a group with the prefix that Hydra accepts, so `logger=x` and `+logger=x` both work.

        Hydra wants a `+` just where the defaults list lacks the group, and the other choices can change that list. So
        the overrides are tried as they are, and the `+` is put on or taken off those that Hydra objects to.
        """
        problems = Problems()
        for override in typed:
            with problems.collecting():
                check_group_option(override)
        problems.raise_if_any()

        prefixed = {override: _first_guess(override) for override in typed}
        tried = []
        while prefixed not in tried:
            tried.append(prefixed)
            try:
                self._defaults_list([*self._search_path, *map(self._first_option, prefixed.values())])
            except ConfigCompositionException as error:
                prefixed = _mended(prefixed, str(error))
        return prefixed  # if Hydra still objects, it does so again when the files are read

    def _first_option(self, override: str) -> str:
        """Return an override with only its first option if it sweeps, since a defaults list passes over a sweep."""
        if not is_sweep(override):
            return override
        jobs = self._app.combinations([override])
        if not jobs:
            raise UserError(f"{override} matches no preset. `--help` lists them.")
        return jobs[0][0]


def _first_guess(override: str) -> str:
    """Return an override of a group with one `+` at most. Of our groups, conf/groups.yaml lists all but one."""
    bare = override.lstrip("+")
    if key_of(override) == _EXPERIMENT and not override.startswith("~"):
        return f"+{bare}"
    if key_of(override) in GROUPS or bare == override:
        return bare
    return f"+{bare}"


def _mended(prefixed: Mapping[str, str], objection: str) -> dict[str, str]:
    """Return the overrides with another prefix for the group that Hydra's error is about, if it is about a prefix."""
    unlisted = _UNLISTED_GROUP.match(objection)
    listed = _LISTED_GROUP.match(objection)
    groups = [key_of(override) for override in prefixed]

    mended = dict(prefixed)
    for typed, override in prefixed.items():
        group = key_of(override)
        if unlisted and unlisted[1] == group:
            mended[typed] = f"+{override}"
        elif listed and group in listed.groups() and groups.count(group) == 1:
            mended[typed] = override.lstrip("+")
    return mended


def check_primary_config(recipe: Recipe, name: str, files: Sequence[ConfigFile]) -> None:
    """Raise `UserError` unless the user's primary config takes this recipe's defaults, ahead of its own settings."""
    names = [file.name for file in files]
    fix = f"Make `- {_RECIPE_ENTRY}` the first entry of its `defaults:`, which stands for any recipe."
    for other in RECIPES:
        if other in names and other != recipe.defaults:
            hint = f"A preview or plan takes recipe={other}."
            raise UserError(f"{name}.yaml takes the defaults of {other}, but this is {recipe.name}. {hint}\n{fix}")
    if RECIPE_CONFIG not in names and recipe.defaults not in names:
        raise UserError(f"{name}.yaml lacks the defaults of {recipe.name}. {fix}")

    for file in files[: names.index(_SHARED_DEFAULTS)]:
        is_hydras_option = file.name.count("/") > 1 and file.name.startswith("hydra/")  # these always come first
        overwritten = sorted(file.settings.keys() & {*top_level_names(), "hydra"})
        if file.is_users and overwritten and not is_hydras_option:
            raise UserError(
                f"{file.name}.yaml sets {', '.join(overwritten)}, but the defaults of {recipe.name} come after it in "
                f"{name}.yaml and would overwrite that. {fix}"
            )
