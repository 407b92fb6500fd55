"""Composes a config with Hydra, checks its keys and values, and returns it as a typed and frozen `Config`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, read_write
from pydantic import ValidationError

from recipes.compat.library_fields import expected_type_if_wrong
from recipes.config.command import Command, read_command
from recipes.config.flags import Flags, split_flags
from recipes.config.hydra_app import ConfigFile, HydraApp, explaining_hydra_errors, open_hydra
from recipes.config.keys import GROUPS, config_keys, key_problem, library_keys
from recipes.config.overrides import key_of
from recipes.config.presets import check_none_is_shadowed, user_presets_folder
from recipes.config.recipes import find_recipe
from recipes.config.user_keys import UserKeys, keys_that_follow
from recipes.core.config import BATCH_SIZE, EPOCHS, RATE_OF_ADAPTER, RATE_OF_FULL, Config
from recipes.core.defaults import FULL_SHARE_OF_RATE, DefaultRules
from recipes.core.errors import Problems
from recipes.core.run import Recipe

# A composed config as nested dictionaries.
Tree = dict[str, Any]
# For `resume=`: takes the composed tree, the recipe and the keys that were given, and fills in the run's own values.
Resumed = Callable[[Tree, Recipe, set[str]], Tree]


@dataclass(frozen=True)
class JobReader:
    """Makes a `Config` of what Hydra composed for a job. A launcher may pickle it, and use it in another process."""

    recipe: Recipe
    user_keys: UserKeys
    users_files: tuple[ConfigFile, ...]
    arguments: tuple[str, ...]  # as they were typed
    resumed: Resumed | None

    @classmethod
    def of(cls, command: Command, arguments: Sequence[str], resumed: Resumed | None) -> JobReader:
        return cls(command.recipe, command.user_keys, command.files.of_user, tuple(arguments), resumed)

    def read(self, composed: DictConfig) -> Config:
        """Return the config of Hydra's current job. Raise `UserError` with all unknown keys, or all wrong values."""
        hydra = HydraConfig.get()
        presets = [f"{group.partition('@')[0]}/{option}" for group, option in hydra.runtime.choices.items()]
        folders = [Path(source.path) for source in hydra.runtime.config_sources if source.schema == "file"]
        check_none_is_shadowed([str(hydra.job.config_name), *presets], folders)

        with explaining_hydra_errors():
            tree = self.user_keys.our_settings(self.recipe, composed)
        overrides = tuple(hydra.overrides.task)
        given = self._given_keys(composed, overrides)
        if self.resumed and tree.get("resume"):
            tree = self.resumed(tree, self.recipe, set(given))

        from_command = {
            "overrides": overrides,
            "given": given,
            "arguments": self.arguments,
            "experiment": hydra.runtime.choices.get("experiment"),
            "hydra_files": files_of_current_job(),
        }
        return _to_config(self.recipe, tree, from_command)

    def read_without_running(self, command: Command, overrides: Sequence[str], number: int = 0) -> Config:
        """Return the config of the command's job with these overrides. Hydra makes no folder for it."""
        composed = command.app.compose(overrides)
        composed.hydra.job.num = number
        composed.hydra.job.id = number
        set_current_job(composed, "hydra.run.dir")
        return self.read(composed)

    def _given_keys(self, composed: DictConfig, overrides: Sequence[str]) -> frozenset[str]:
        """Return the keys that a job's command sets, also through a group or a variable of the user's own.

        Such keys win over those of a run that is resumed or continued, so `seed=2` does what `train.seed=2` would.
        """
        given = {key_of(override) for override in overrides}
        for override in overrides:
            files = self._files_chosen_by(override)
            if not files or key_of(override) in GROUPS:
                continue
            given.discard(key_of(override))  # `train=quick` gives the keys of that file, and not all of `train`
            for file in files:
                given.update(key for key, value in file.settings.items() if not isinstance(value, dict))
        return frozenset(given | keys_that_follow(composed, given))

    def _files_chosen_by(self, override: str) -> list[ConfigFile]:
        """Return the user's files that an override such as `debug=[a,b]` chooses, with the files that those list."""
        group = key_of(override).partition("@")[0]
        names = {f"{group}/{option}" for option in re.findall(r"[\w./-]+", override.partition("=")[2])}
        chosen = [file for file in self.users_files if file.name in names]
        for parent in chosen:  # which grows
            chosen.extend(file for file in self.users_files if file.parent == parent.name and file not in chosen)
        return chosen


def compose(
    recipe: str | Recipe, arguments: Sequence[str] = (), *, names_data: bool = False, resumed: Resumed | None = None
) -> Config:
    """Return the config that the recipe's command would make of these overrides and flags of Hydra's.

    `names_data` says that the caller supplies the data, so that the bundled sample is not added.
    """
    recipe = find_recipe(recipe)
    flags, overrides = split_flags(recipe, arguments)
    with open_hydra_for(recipe, flags, overrides) as app:
        command = read_command(app, recipe, flags, overrides, names_data=names_data)
        command.refuse_sweep()
        reader = JobReader.of(command, arguments, resumed)
        return reader.read_without_running(command, command.for_hydra())


@contextmanager
def open_hydra_for(
    recipe: Recipe, flags: Flags, overrides: Sequence[str], clock: Callable[[], datetime] = datetime.now
) -> Iterator[HydraApp]:
    """Set Hydra up with the user's folders and the primary config that a command names."""
    with open_hydra(recipe, user_folders(flags, overrides), flags.config_name, clock) as app:
        yield app


def user_folders(flags: Flags, overrides: Sequence[str]) -> list[Path]:
    """Return the folders of configs that the flags name, and conf/ unless `hydra.searchpath` is given."""
    folders = flags.folders()
    own_conf = user_presets_folder()
    if own_conf and not any(key_of(override) == "hydra.searchpath" for override in overrides):
        folders.append(own_conf)
    return folders


def set_current_job(composed: DictConfig, folder_key: str) -> None:
    """Make `${hydra:...}` resolve as it would in a job of this config, whose folder is named by `folder_key`."""
    HydraConfig.instance().set_config(composed)
    with read_write(composed.hydra):
        folder = OmegaConf.select(composed, folder_key)
        composed.hydra.runtime.output_dir = os.path.abspath(folder)  # noqa: PTH100 (as Hydra does)
    HydraConfig.instance().set_config(composed)


def files_of_current_job() -> tuple[Path, ...]:
    """Return the log files and the `output_subdir` that Hydra writes for its current job, if there is a job."""
    if not HydraConfig.initialized():
        return ()
    hydra = HydraConfig.get()
    handlers = (hydra.job_logging or {}).get("handlers") or {}
    files = [Path(handler.filename) for handler in handlers.values() if "filename" in handler]
    if hydra.output_subdir:
        files.append(Path(hydra.runtime.output_dir, hydra.output_subdir))
    return tuple(file.resolve() for file in files)


def _to_config(recipe: Recipe, tree: Tree, from_command: Mapping[str, Any]) -> Config:
    """Check the keys and values of our settings, and return them with the fields that `from_command` has."""
    _wrap_single_loss_in_list(tree, recipe)
    automatic = _fill_in_auto(tree, recipe.default_rules)
    values = _flatten(tree)

    problems = Problems()
    for key in (*values, *tree.get("needs", ())):
        problem = key_problem(recipe, key)
        if problem:
            problems.add([problem])
    problems.raise_if_any()

    problems.add(_wrong_library_values(recipe, values))
    try:
        config = Config.model_validate({**tree, **from_command, "recipe": recipe.name, "automatic": automatic})
    except ValidationError as error:
        problems.add(_explain_validation_error(error, values))
    problems.raise_if_any()
    return config


def _wrap_single_loss_in_list(tree: Tree, recipe: Recipe) -> None:
    """Turn `train.loss_type=NAME` into `[NAME]` if the recipe's trainer takes a list of losses. TRL allows both."""
    takes_list = library_keys(recipe).get("train.loss_type", "").startswith("list")
    if takes_list and isinstance(tree.get("train", {}).get("loss_type"), str):
        tree["train"]["loss_type"] = [tree["train"]["loss_type"]]


def _fill_in_auto(tree: Tree, rules: DefaultRules) -> frozenset[str]:
    """Replace an `auto` batch size, epoch count or rate by its value for a large file and model. Return their keys.

    Checks and plans need numbers before the rows are read. `recipes.planning.auto_settings` sets the final values.
    """
    provisional = {
        BATCH_SIZE: rules.batch_size,
        EPOCHS: 1.0,
        RATE_OF_ADAPTER: rules.learning_rate,
        RATE_OF_FULL: rules.learning_rate * FULL_SHARE_OF_RATE,
    }
    values = _flatten(tree)
    automatic = frozenset(key for key in provisional if values.get(key) == "auto")
    for key in automatic:
        section, name = key.split(".")
        tree[section][name] = provisional[key]
    return automatic


def _wrong_library_values(recipe: Recipe, values: Mapping[str, Any]) -> Iterator[str]:
    """Yield a problem for each key that is passed on to TRL or PEFT and has a value of the wrong type."""
    ours = config_keys()
    for key, annotation in library_keys(recipe).items():
        if key not in values or key in ours:
            continue
        expected = expected_type_if_wrong(values[key], annotation)
        if expected:
            yield _wrong_value(key, values[key], expected)


def _explain_validation_error(error: ValidationError, values: Mapping[str, Any]) -> Iterator[str]:
    """Yield each of pydantic's complaints as a problem that names the config key and the values that it takes."""
    descriptions = config_keys()
    for detail in error.errors():
        path = [str(part) for part in detail["loc"]]
        top_level = path[0]
        key = ".".join(path[:2])
        if top_level in descriptions and top_level != "plugins":  # a key that is in no section
            key = top_level

        if key in values:
            expected = descriptions.get(key) or descriptions.get(top_level, f"the name of a preset in conf/{key}/")
            yield _wrong_value(key, values[key], expected)
        else:
            yield f"{key} is missing."


def _wrong_value(key: str, value: Any, expected: str) -> str:
    """Return the message for a wrong value, which is spelt as it would be typed."""
    if value is None:
        value = "null"
    elif isinstance(value, bool):
        value = str(value).lower()
    return f"{key}={value}: expected {expected}."


def _flatten(tree: Tree) -> dict[str, Any]:
    """Return the values of the top-level keys and of the dotted keys one level down. No key is declared deeper."""
    values = {}
    for name, value in tree.items():
        values[name] = value
        if isinstance(value, dict):
            for inner_name, inner_value in value.items():
                values[f"{name}.{inner_name}"] = inner_value
    return values
