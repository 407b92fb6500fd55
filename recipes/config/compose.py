"""Composes a config with Hydra, checks its keys and values, and returns it as a typed and frozen `Config`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError
from yaml import YAMLError

from recipes.compat.library_fields import expected_type_if_wrong
from recipes.config.keys import config_keys, key_problem, library_keys
from recipes.config.overrides import key_of, normalise, with_own_presets
from recipes.config.presets import CONF, check_no_preset_is_shadowed
from recipes.config.recipes import find_recipe
from recipes.core.config import BATCH_SIZE, EPOCHS, RATE_OF_ADAPTER, RATE_OF_FULL, Config
from recipes.core.defaults import FULL_SHARE_OF_RATE, DefaultRules
from recipes.core.errors import Problems, UserError, did_you_mean, first_line
from recipes.core.run import Recipe

# A composed config as nested dictionaries.
Tree = dict[str, Any]
# For `resume=`: takes the composed tree, the recipe and the keys that were given, and fills in the run's own values.
Resumed = Callable[[Tree, Recipe, set[str]], Tree]

# Lines of Hydra's and OmegaConf's errors that do not help a user.
_UNHELPFUL_LINE = re.compile(r"object_type=|See https?://")


def compose(
    recipe: str | Recipe, overrides: Sequence[str] = (), *, names_data: bool = False, resumed: Resumed | None = None
) -> Config:
    """Return the config that the recipe's command would make of these overrides.

    `names_data` says that the caller supplies the data, so that the bundled sample is not added.
    """
    recipe = find_recipe(recipe)
    overrides = normalise(recipe, overrides, names_data=names_data)
    with _separate_hydra(), explaining_hydra_errors():
        composed = hydra.compose(config_name(recipe), with_own_presets(overrides), return_hydra_config=True)
        check_no_preset_is_shadowed(composed.hydra.runtime.choices)
        with open_dict(composed):
            del composed["hydra"]
        return to_config(recipe, composed, overrides, resumed)


def config_name(recipe: Recipe) -> str:
    """Return the name of the recipe's primary Hydra config.

    If the recipe's defaults are a mapping and not a file in conf/, register them with Hydra first.
    """
    if isinstance(recipe.defaults, str):
        return recipe.defaults
    help_text = {"app_name": recipe.command, "header": f"Train by {recipe.name}.", "footer": f"python {recipe.command}"}
    node = {"defaults": ["common", "_self_", "groups"], "hydra": {"help": help_text}, **recipe.defaults}
    ConfigStore.instance().store("own_recipe", node)
    return "own_recipe"


def to_config(recipe: Recipe, composed: DictConfig, overrides: Sequence[str], resumed: Resumed | None) -> Config:
    """Convert what Hydra composed to a `Config`. Raise `UserError` with all unknown keys, or all wrong values."""
    with explaining_hydra_errors():
        tree = cast(Tree, OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    given_keys = frozenset(key_of(override) for override in overrides)
    if resumed and tree.get("resume"):
        tree = resumed(tree, recipe, set(given_keys))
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
    from_command = {"recipe": recipe.name, "overrides": tuple(overrides), "given": given_keys, "automatic": automatic}
    from_command["arguments"] = tuple(overrides)
    try:
        config = Config.model_validate(tree | from_command)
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
            expected = descriptions.get(key) or descriptions.get(top_level, f"a group's option, as in {key}=NAME")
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


@contextmanager
def explaining_hydra_errors() -> Iterator[None]:
    """Turn the errors of Hydra, OmegaConf and the YAML parser into `UserError`."""
    try:
        yield
    except MissingConfigException as error:
        raise UserError(_missing_preset_message(error)) from None
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        lines = [line.strip() for line in str(error).splitlines()]
        helpful = [line for line in lines if line and not _UNHELPFUL_LINE.match(line)]
        if error.__cause__:
            helpful.append(first_line(error.__cause__))
        raise UserError("\n".join(helpful)) from None


def _missing_preset_message(error: MissingConfigException) -> str:
    """Say which option of which group Hydra could not find, and list the options that exist."""
    group, _, option = (error.missing_cfg_file or "").rpartition("/")
    if not group:
        return first_line(error)
    if option.startswith("submitit"):
        return f"{group}={option} needs an extra. Run `pip install hydra-submitit-launcher`."

    options = error.options or ()
    message = f"{group}={option} is not a preset.{did_you_mean(option, options)}"
    if options:
        message += f" The options are {', '.join(options)}."
    return f"{message} Your own go in conf/{group}/."


@contextmanager
def _separate_hydra() -> Iterator[None]:
    """Initialize Hydra with our conf/, and put its earlier state back afterwards.

    Hydra is a singleton, and the caller may be a Hydra application too.
    """
    callers_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers_hydra
