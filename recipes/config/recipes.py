"""Finds the recipe that a name means: one that comes with Tunewright, or the `RECIPE` in a user's own file."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib
import re
from pathlib import Path

from recipes.config.functions import import_file
from recipes.config.plugins import code_bytes
from recipes.config.presets import ROOT
from recipes.core.config import RECIPES, expand_home
from recipes.core.errors import UserError, did_you_mean, missing_path
from recipes.core.rows import RowKind
from recipes.core.run import Recipe

DEFAULT_RECIPE = RECIPES[0]


def find_recipe(named: str | Recipe, file: Path | None = None) -> Recipe:
    """Return the recipe for a built-in name, the path of a .py file, or a `Recipe` object.

    A user's recipe is checked, and its `file` is filled in. Pass `file` if you know where the object was defined.
    """
    if isinstance(named, Recipe):
        _check_fields(named)
        return _with_file(named, file)
    if named.lower() in RECIPES:
        return importlib.import_module(f"recipes.{named.lower()}").RECIPE
    if not named.endswith(".py"):
        fix = f"Use {', '.join(RECIPES)}, or name the .py file of your own."
        raise UserError(f"{named} is not a recipe.{did_you_mean(named, RECIPES)} {fix}")

    file = Path(expand_home(named))
    if not file.is_file():
        raise UserError(missing_path("recipe", str(file)))
    recipe = _import_recipe(file.resolve())
    _check_fields(recipe)
    return _with_file(recipe, file)


def recipe_digest(recipe: Recipe) -> str:
    """Return a hash of the code of a user's recipe, since other code may give another result."""
    if recipe.file and recipe.file.is_file():
        code = recipe.file.read_bytes()
    else:  # a recipe from a notebook cell has no file
        code = code_bytes(recipe.build_trainer.__code__)
    return hashlib.sha256(code).hexdigest()[:16]


def _check_fields(recipe: Recipe) -> None:
    """Raise a `UserError` that lists the required fields which the recipe lacks or has wrong."""
    requirements = {
        "a name of one word": re.fullmatch(r"\w[\w-]*", recipe.name),
        "rows=, such as COMPLETIONS or PAIRS from recipes.data.row_kinds": isinstance(recipe.rows, RowKind),
        'config_class=, such as "SFTConfig"': recipe.config_class,
        "build_trainer=, a function": callable(recipe.build_trainer),
        'averages_over="tokens" or "rows"': recipe.averages_over in ("tokens", "rows", None),
        'ranked_by="loss" or "reward_accuracy"': recipe.ranked_by in ("loss", "reward_accuracy"),
    }
    unmet = [requirement for requirement, is_met in requirements.items() if not is_met]
    if unmet:
        raise UserError(f"the recipe {recipe.name} needs {'; '.join(unmet)}.")


def _with_file(recipe: Recipe, file: Path | None) -> Recipe:
    """Return a user's recipe with its `file` set, by default to the file of `build_trainer`. Ours keep having none."""
    code = getattr(recipe.build_trainer, "__code__", None)
    source = Path(code.co_filename).resolve() if code else Path.cwd()
    is_built_in = recipe.name in RECIPES and source == ROOT / "recipes" / f"{recipe.name}.py"
    if is_built_in or recipe.file:
        return recipe
    return dataclasses.replace(recipe, file=(file or source).resolve())


def _import_recipe(file: Path) -> Recipe:
    """Import a user's file and return its `RECIPE`."""
    module = import_file(file, "tunewright_recipe")
    if not isinstance(getattr(module, "RECIPE", None), Recipe):
        raise UserError(f"{file} has no recipe. Give it a line such as RECIPE = Recipe(...).")
    return module.RECIPE
