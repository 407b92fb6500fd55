"""Hydra, set up with our presets and the user's. Only this module uses names that are internal to Hydra.

`hydra.main` would not do. It reads `sys.argv`, takes only one more folder, and does not tell which file set a key.
"""

from __future__ import annotations

import functools
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from recipes.config.presets import CONF
from recipes.core.errors import UserError, did_you_mean, first_line
from recipes.core.run import Recipe

RECIPE_CONFIG = "_recipe"  # the name under which the defaults of the command's recipe are stored

_OUR_PROVIDER = "main"  # Hydra's word for the application's own configs
_EXTRAS = {"submitit": "hydra-submitit-launcher", "optuna": "hydra-optuna-sweeper", "joblib": "hydra-joblib-launcher"}
# Lines of Hydra's and OmegaConf's errors that do not help a user.
_UNHELPFUL_LINE = re.compile(r"object_type=|See https?://")

Task = Callable[[DictConfig], object]


@dataclass(frozen=True)
class ConfigFile:
    """One of the configs that Hydra merges."""

    name: str  # such as `experiment/my_run`
    settings: dict[str, Any]  # as `dotted` gives them, from the top of the config, with nothing resolved
    is_users: bool
    parent: str | None  # the config whose defaults list has this one


@dataclass(frozen=True)
class DefaultsList:
    """The configs that Hydra merges for a command, in their order, and the option that it takes from each group."""

    files: list[ConfigFile]
    choices: dict[str, str | None]

    def keys(self) -> set[str]:
        """Return the dotted keys that any of the files has."""
        return {key for file in self.files for key in file.settings}

    def set_by_user(self) -> dict[str, Any]:
        """Return what the user's files set, by dotted keys. A later file has the last word."""
        settings: dict[str, Any] = {}
        for file in self.files:
            if file.is_users:
                settings.update(file.settings)
        return settings


class _CommandTime:
    """The one time that every `${now:...}` of a command gives. A launcher pickles this with Hydra's other resolvers."""

    def __init__(self, clock: Callable[[], datetime]) -> None:
        self._clock = clock

    @functools.cached_property
    def _time(self) -> datetime:
        return self._clock()

    def format(self, pattern: str) -> str:
        return self._time.strftime(pattern)


class HydraApp:
    """Composes and runs one primary config. Get one from `open_hydra`."""

    def __init__(self, hydra: Hydra, config_name: str, user_folders: Sequence[Path]) -> None:
        self._hydra = hydra
        self._loader: Any = hydra.config_loader
        self._config_name = config_name
        self._user_folders = user_folders
        self.has_only_our_files = not user_folders and config_name == RECIPE_CONFIG

    def groups(self, overrides: Sequence[str]) -> Callable[[str], bool]:
        """Return a test of whether a name is a config group's. Of the overrides, only `hydra.searchpath` counts."""
        with _naming_undecodable(self._user_folders):
            _, repository = self._loader._parse_overrides_and_create_caching_repo(self._config_name, list(overrides))
        return repository.group_exists

    def top_level_groups(self) -> list[str]:
        return self._loader.list_groups("")

    def defaults_list(self, overrides: Sequence[str]) -> DefaultsList:
        """Return the configs that these overrides choose. Overrides that sweep are passed over."""
        parsed, repository = self._loader._parse_overrides_and_create_caching_repo(self._config_name, list(overrides))
        with _naming_undecodable(self._user_folders):
            chosen = create_defaults_list(repository, self._config_name, parsed, prepend_hydra=True, skip_missing=True)

        files = []
        for default in chosen.defaults:
            loaded = repository.load_config(default.config_path)
            content: Any = OmegaConf.to_container(loaded.config)
            if default.package:  # such as `hydra.sweeper`: the place in the config where this file's keys go
                for section in reversed(default.package.split(".")):
                    content = {section: content}
            name = str(default.config_path)
            is_of_a_plugin = name.startswith("hydra/") and not loaded.path.startswith("file://")
            is_users = loaded.provider not in ("hydra", _OUR_PROVIDER) and not is_of_a_plugin
            files.append(ConfigFile(name, dotted(content), is_users, default.parent))
        return DefaultsList(files, dict(chosen.overrides.known_choices))

    def parse(self, override: str) -> Override:
        """Return Hydra's reading of an override, in which `glob()` finds the options of a group."""
        return OverridesParser.create(config_loader=self._loader).parse_overrides([override])[0]

    def combinations(self, overrides: Sequence[str]) -> list[list[str]]:
        """Return the overrides of each job that Hydra's basic sweeper would make of these."""
        return BasicSweeper.split_arguments([self.parse(override) for override in overrides], max_batch_size=None)[0]

    def compose(self, overrides: Sequence[str], *, sweep: bool = False) -> DictConfig:
        """Return the config, with its `hydra` section. With `sweep`, overrides that sweep are passed over."""
        mode = RunMode.MULTIRUN if sweep else RunMode.RUN
        return self._hydra.compose_config(self._config_name, list(overrides), run_mode=mode)

    def run(self, task: Task, overrides: Sequence[str]) -> None:
        """Have Hydra set up one job, with its folder, logging and callbacks, and call `task` with the job's config."""
        self._hydra.run(self._config_name, task, list(overrides))

    def multirun(self, task: Task, overrides: Sequence[str]) -> None:
        """Have Hydra's sweeper and launcher call `task` with the config of each job."""
        self._hydra.multirun(self._config_name, task, [*overrides, "hydra.mode=MULTIRUN"])

    def show(self, flags: Namespace, overrides: Sequence[str]) -> None:
        """Print what `--help`, `--hydra-help`, `--cfg` or `--info` asks for."""
        if flags.hydra_help:  # which is composed without the application's config, so no override would fit
            with _named_as_our_script():
                self._hydra.hydra_help(self._config_name, flag_parser(), Namespace(overrides=[]))
        elif flags.help:
            arguments = Namespace(overrides=list(overrides), resolve=flags.resolve)
            self._hydra.app_help(self._config_name, flag_parser(), arguments)
        elif flags.cfg:
            self._hydra.show_cfg(self._config_name, list(overrides), flags.cfg, flags.package, flags.resolve)
        else:
            self._hydra.show_info(flags.info, self._config_name, list(overrides))

    def shell_completion(self, request: str) -> None:
        """Print Hydra's answer to a request such as `install=bash` or `query=bash`."""
        with _named_as_our_script():
            self._hydra.shell_completion(self._config_name, [request])


@contextmanager
def open_hydra(
    recipe: Recipe,
    user_folders: Sequence[Path],
    config_name: str | None = None,
    clock: Callable[[], datetime] = datetime.now,
) -> Iterator[HydraApp]:
    """Set Hydra up for a recipe, and turn its errors into `UserError` inside the block.

    `config_name` is the user's primary config, if there is one. `clock` is asked at most once, for every `${now:...}`.
    """
    search_path = create_config_search_path(str(CONF))
    for folder in user_folders:
        search_path.prepend("user", f"file://{folder}", anchor=SearchPathQuery(provider="schema"))

    with _restoring_hydra(), explaining_hydra_errors():
        version.setbase("1.3")
        ConfigStore.instance().store(RECIPE_CONFIG, _recipe_config(recipe), provider=_OUR_PROVIDER)
        hydra = Hydra.create_main_hydra2(recipe.name, search_path)
        OmegaConf.register_new_resolver("now", _CommandTime(clock).format, replace=True, use_cache=True)
        yield HydraApp(hydra, config_name or RECIPE_CONFIG, user_folders)


@contextmanager
def _restoring_hydra() -> Iterator[None]:
    """Give the block a Hydra of its own, and put the earlier one back afterwards.

    Hydra is a singleton. The caller may be a Hydra application too, or a job of ours that composes another config.
    """
    hydra = GlobalHydra.instance().hydra
    config = HydraConfig.instance().cfg
    version_base = version.VersionBase.instance().version_base
    job_name = JobRuntime().get("name")
    stored_configs = dict(ConfigStore.instance().repo)
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = hydra
        HydraConfig.instance().cfg = config
        version.VersionBase.instance().version_base = version_base
        JobRuntime().set("name", job_name)
        ConfigStore.instance().repo.update(stored_configs)
        setup_globals()  # which brings back Hydra's own `now`


@contextmanager
def _naming_undecodable(folders: Sequence[Path]) -> Iterator[None]:
    """Turn the error that Hydra raises for a config that is not UTF-8 into a `UserError` that names such files."""
    try:
        yield
    except UnicodeDecodeError:
        files = [file for folder in folders for file in sorted(folder.rglob("*.yaml")) if file.is_file()]
        broken = [str(file) for file in files if "\ufffd" in file.read_text(encoding="utf-8", errors="replace")]
        raise UserError(f"Hydra reads only UTF-8. Save {', '.join(broken) or 'your config files'} as UTF-8.") from None


@contextmanager
def _named_as_our_script() -> Iterator[None]:
    """Have Hydra call the program `tunewright` inside the block. It takes the name from `sys.argv`."""
    original = sys.argv
    sys.argv = ["tunewright"]
    try:
        yield
    finally:
        sys.argv = original


def flag_parser() -> ArgumentParser:
    """Return Hydra's parser of flags. It raises `ArgumentError` for a mistake."""
    parser = get_args_parser()
    parser.exit_on_error = False
    return parser


def dotted(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return every value in nested mappings by its dotted key. A mapping is listed itself, and so is what it holds."""
    values = {}
    for name, value in tree.items():
        values[f"{prefix}{name}"] = value
        if isinstance(value, dict):
            values.update(dotted(value, f"{prefix}{name}."))
    return values


def _recipe_config(recipe: Recipe) -> dict[str, Any]:
    """Return the config that has a recipe's defaults, which are a file in our conf/ or a mapping in the recipe."""
    if isinstance(recipe.defaults, str):
        return {"defaults": [recipe.defaults, "_self_"]}
    help_text = {"app_name": recipe.command, "header": f"Train by {recipe.name}.", "footer": f"python {recipe.command}"}
    return {"defaults": ["common", "_self_", "groups"], "hydra": {"help": help_text}, **recipe.defaults}


@contextmanager
def explaining_hydra_errors() -> Iterator[None]:
    """Turn the errors of Hydra, OmegaConf and the YAML parser into `UserError`."""
    try:
        yield
    except MissingConfigException as error:
        raise UserError(_missing_config_message(error)) from None
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        lines = [line.strip() for line in str(error).splitlines()]
        helpful = [line for line in lines if line and not _UNHELPFUL_LINE.match(line)]
        if error.__cause__:
            helpful.append(first_line(error.__cause__))
        raise UserError("\n".join(helpful)) from None


def _missing_config_message(error: MissingConfigException) -> str:
    """Say which config Hydra could not find. For an option of a group, list the options that exist."""
    group, _, option = (error.missing_cfg_file or "").rpartition("/")
    if str(error).startswith("Cannot find primary config"):
        return f"there is no {error.missing_cfg_file}.yaml in conf/ or in the folder that --config-dir names."
    if not group:
        return first_line(error)
    package = _EXTRAS.get(option.partition("_")[0])
    if package and group.startswith("hydra/"):
        return f"{group}={option} needs an extra. Run `pip install {package}`."

    options = error.options or ()
    message = f"{group}={option} is not a preset.{did_you_mean(option, options)}"
    if options:
        message += f" The options are {', '.join(options)}."
    return f"{message} Your own go in conf/{group}/."
