"""Turns nested settings, as a run file or a `DictConfig` has them, into overrides."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from recipes.config.compose import compose
from recipes.config.hydra_app import dotted, explaining_hydra_errors
from recipes.config.keys import GROUPS
from recipes.config.overrides import to_hydra_value
from recipes.config.presets import CONF, default_plugins
from recipes.config.user_keys import UserKeys
from recipes.core.run import Recipe

# The groups in which `GROUP: {name: X}` means the same as `GROUP=X`.
_GROUPS_CHOSEN_BY_NAME = ("adapter", "quantization", "parallel")
# The groups in which a plugin may provide an option that has no preset.
_GROUPS_OPEN_TO_PLUGINS = ("quantization", "parallel")
# YAML reads `off` and `no` as False. These keys take the word itself.
_WORD_FOR_FALSE = {"speed": "off", "train.eval_strategy": "no", "train.save_strategy": "no"}


def overrides_from_config(recipe: Recipe, config: Mapping[Any, Any]) -> list[str]:
    """Return the overrides that give a run the settings of a caller's config, whose other keys are the caller's own.

    Interpolations are resolved here, so they may refer to those other keys, and to the config's parents.
    """
    with explaining_hydra_errors():
        if not isinstance(config, DictConfig):
            config = OmegaConf.create(dict(config))
        unresolved: Any = OmegaConf.to_container(config)
        settings = UserKeys.of([dotted(unresolved)]).our_settings(recipe, config)
        if isinstance(config.get("experiment"), str):
            settings["experiment"] = config.experiment

    # A config that was composed from our files has every key, and those that are at their defaults were not given.
    keys = dotted(settings)
    if all(f"plugins.{name}" in keys for name in default_plugins()):
        settings.pop("needs", None)
        flat = differences_from_defaults(settings, recipe)
    else:
        flat = dict(flatten_settings(settings))
    return [as_override(key, value) for key, value in flat.items()]


def differences_from_defaults(settings: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Return, by dotted key, the nested `settings` that differ from the recipe's defaults.

    A run records every key, but some checks go by which keys a command gives, so the defaults must not count as given.
    """
    names_data = bool(settings["dataset"]["path"] or settings["dataset"]["mix"])
    default_config = compose(recipe, names_data=names_data)
    defaults = dict(flatten_settings(default_config.model_dump()))
    for key in default_config.automatic:
        defaults[key] = "auto"

    return {key: value for key, value in flatten_settings(settings) if key not in defaults or defaults[key] != value}


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested settings as pairs of a dotted key and its value.

    Only the top-level sections are opened, so a setting whose value is a mapping stays whole. Under `plugins` and
    `hydra`, every level is opened. A key such as `adapter.name` becomes `adapter`, which chooses that preset.
    """
    section = prefix.removesuffix(".")
    for name, value in settings.items():
        key = f"{prefix}{name}"
        may_be_section = not prefix or key.startswith(("plugins.", "hydra."))
        if may_be_section and isinstance(value, dict):
            yield from flatten_settings(value, f"{key}.")
        elif section in _GROUPS_CHOSEN_BY_NAME:
            yield key.removesuffix(".name"), value
        else:
            yield key, value


def as_override(key: str, value: Any) -> str:
    """Return one setting of a YAML file as a `KEY=VALUE` override for Hydra."""
    if value is False and key in _WORD_FOR_FALSE:
        value = _WORD_FOR_FALSE[key]

    chooses_option_of_group = key in GROUPS and isinstance(value, str)
    if not chooses_option_of_group:
        return f"{key}={to_hydra_value(value)}"
    if key in _GROUPS_OPEN_TO_PLUGINS and not (CONF / key / f"{value}.yaml").is_file():
        return f"{key}.name={to_hydra_value(value)}"  # an option that a plugin provides
    return f"{key}={value}"
