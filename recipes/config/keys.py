"""Lists the config keys that exist, and tells a user who typed another key what to use instead."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from recipes.compat.library_fields import library_fields
from recipes.config.recipes import find_recipe
from recipes.config.redirects import PEER_KEYS, REPLACED_KEYS
from recipes.core.config import RECIPES, Config, Section
from recipes.core.run import Recipe

GROUPS = ("model", "dataset", "quantization", "adapter", "parallel", "experiment")
NO_HINT = "`--cfg job` lists the keys."
# Any key is allowed below these.
_FREE_FORM_KEYS = ("plugins", "hydra", "dataset.columns", "dataset.keep", "needs")
_HYDRA_SECTIONS_THAT_GROW = ("hydra.sweeper.", "hydra.launcher.", "hydra.job_logging.", "hydra.hydra_logging.")
# A recipe takes these sections only if it lists them in `own_keys`.
_OPTIONAL_SECTIONS = ("teacher", "rewards")
# A typo leaves out or adds at most this many letters. Two letters that change places count as one of each.
_MAX_TYPO_EDITS = 2


def library_keys(recipe: Recipe) -> dict[str, str]:
    """Return the keys that are passed on to TRL and PEFT under their own names, each with its type annotation."""
    annotations = {}
    for section, config_class in (("train", recipe.config_class), ("adapter", "LoraConfig")):
        for name, annotation in library_fields(config_class).items():
            key = f"{section}.{name}"
            if name not in REPLACED_KEYS or key in recipe.own_keys:
                annotations[key] = annotation
    return annotations


def config_keys() -> dict[str, str]:
    """Return the keys of the typed config, each with a description of the values that it takes."""
    descriptions = {}
    for name, field in Config.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            for inner_name, inner_field in field.annotation.model_fields.items():
                descriptions[f"{name}.{inner_name}"] = inner_field.description or ""
        elif field.description:
            descriptions[name] = field.description
    return descriptions


def known_keys(recipe: Recipe) -> set[str]:
    """Return the dotted keys of the typed config, and those that the recipe passes on to TRL and PEFT."""
    return {*config_keys(), *library_keys(recipe)}


@functools.cache
def top_level_names() -> frozenset[str]:
    """Return the first part of each of our keys, such as `train` and `precision`."""
    return frozenset(key.partition(".")[0] for key in config_keys())


def is_in_our_sections(key: str) -> bool:
    """Return whether a key starts with one of our top-level names or groups, and so is not the user's or Hydra's."""
    section = key.partition(".")[0]
    return section in top_level_names() or section in GROUPS


def hydra_key_problems(key: str, files: Sequence[Mapping[str, Any]], *, adds: bool) -> Iterator[str]:
    """Yield a problem if Hydra has no such key. `files` has the settings of each config that is merged.

    Any key may go into a map that a file leaves empty. With a `+`, a key may also go to a sweeper, a launcher or a
    logging config, since those pass their keys on.
    """
    known = {name for settings in files for name in settings if name.startswith("hydra.")}
    empty = {name for settings in files for name, value in settings.items() if value is None or value == {}}
    is_in_empty_map = any(key.startswith(f"{name}.") for name in empty)
    if key in known or is_in_empty_map or (adds and key.startswith(_HYDRA_SECTIONS_THAT_GROW)):
        return

    similar = difflib.get_close_matches(key, sorted(known), n=1, cutoff=0.85)
    hint = f"Did you mean {similar[0]}?" if similar else "`--cfg hydra` lists Hydra's keys."
    if key.startswith(("hydra.launcher.", "hydra.sweeper.")):
        hint += " The keys of a launcher or a sweeper come with hydra/launcher=NAME or hydra/sweeper=NAME."
    yield f"unknown key {key}. {hint}"


def key_problem(recipe: Recipe, key: str) -> str | None:
    """Return why `key` cannot be set in this recipe, with the fix, or None if it can be set."""
    section = key.partition(".")[0]
    if section in _OPTIONAL_SECTIONS and section not in recipe.own_keys:
        other_recipe = next(name for name in RECIPES if section in find_recipe(name).own_keys)
        return _other_recipe_message(recipe, key, other_recipe)

    known = known_keys(recipe)
    if _is_allowed(key, known):
        return None
    return _unknown_key_message(recipe, key, known)


def _is_allowed(key: str, known: set[str]) -> bool:
    """Return whether `key` is a known key, lies inside a key that holds a mapping, or is a whole section."""
    first_two_parts = ".".join(key.split(".")[:2])  # as of train.lr_scheduler_kwargs.min_lr
    if key in known or first_two_parts in known:
        return True
    if any(f"{key}.".startswith(f"{free_form}.") for free_form in _FREE_FORM_KEYS):
        return True
    return any(name.startswith(f"{key}.") for name in known)


def _unknown_key_message(recipe: Recipe, key: str, known: set[str]) -> str:
    """Say what to use in place of a key that this recipe lacks."""
    name = _last_part(key)
    if name in REPLACED_KEYS:
        return f"{key} is not a key here. Use {REPLACED_KEYS[name]}."
    if name in PEER_KEYS and not any(known_key.endswith(f".{name}") for known_key in known):
        return f"{key} is not a key here. Use {PEER_KEYS[name]}."
    for other_recipe in RECIPES:
        if key in library_keys(find_recipe(other_recipe)):
            return _other_recipe_message(recipe, key, other_recipe)

    suggestions = _suggest_keys(key, known)
    if suggestions:
        return f"unknown key {key}. Did you mean {' or '.join(suggestions)}?"
    return f"unknown key {key}. {NO_HINT}"


def _suggest_keys(key: str, known: set[str]) -> list[str]:
    """Return the known keys that have the same last part as `key`, or else the one key of which it is a typo."""
    name = _last_part(key)
    if name != "name":  # too many sections have one
        in_other_sections = [known_key for known_key in sorted(known) if _last_part(known_key) == name]
        if in_other_sections:
            return in_other_sections
    for similar in difflib.get_close_matches(key, [*known, *GROUPS], n=3, cutoff=0.7):
        if _is_typo_of(name, _last_part(similar)):
            return [similar]
    return []


def _is_typo_of(typed: str, known: str) -> bool:
    """Return whether `typed` is `known` cut short or mistyped. A name that merely looks alike has another meaning."""
    edits = [letter for letter in difflib.ndiff(typed, known) if not letter.startswith(" ")]
    return len(edits) <= _MAX_TYPO_EDITS or known.startswith(typed)


def _last_part(key: str) -> str:
    return key.rpartition(".")[2]


def _other_recipe_message(recipe: Recipe, key: str, other_recipe: str) -> str:
    """Say that `key` belongs to another recipe than the one that is running."""
    running = recipe.file or f"recipes.{recipe.name}"
    return f"{key} is a key of recipes.{other_recipe}, not of {running}. A preview or plan takes recipe={other_recipe}."
