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
    """`file` is where a recipe was defined, if the caller knows."""
    if isinstance(named, Recipe):
        return _placed(named, file)
    if named.lower() in RECIPES:
        return importlib.import_module(f"recipes.{named.lower()}").RECIPE
    if not named.endswith(".py"):
        fix = f"Use {', '.join(RECIPES)}, or name the .py file of your own."
        raise UserError(f"{named} is not a recipe.{did_you_mean(named, RECIPES)} {fix}")
    if not (file := Path(expand_home(named))).is_file():
        raise UserError(missing_path("recipe", str(file)))
    return _placed(_load(file.resolve()), file)


def recipe_digest(recipe: Recipe) -> str:
    """Changes with the code of a user's recipe, since its result may then change too. A notebook's has no file."""
    file = recipe.file or Path()
    code = file.read_bytes() if file.is_file() else code_bytes(recipe.build_trainer.__code__)
    return hashlib.sha256(code).hexdigest()[:16]


def _placed(recipe: Recipe, file: Path | None) -> Recipe:
    needs = {
        "a name of one word": re.fullmatch(r"\w[\w-]*", recipe.name),
        "rows=, such as COMPLETIONS or PAIRS from recipes.data.row_kinds": isinstance(recipe.rows, RowKind),
        'config_class=, such as "SFTConfig"': recipe.config_class,
        "build_trainer=, a function": callable(recipe.build_trainer),
        'averages_over="tokens" or "rows"': recipe.averages_over in ("tokens", "rows", None),
    }
    if lacking := [what for what, is_met in needs.items() if not is_met]:
        raise UserError(f"the recipe {recipe.name} needs {'; '.join(lacking)}.")
    code = getattr(recipe.build_trainer, "__code__", None)
    source = Path(code.co_filename if code else "").resolve()
    is_ours = recipe.name in RECIPES and source == ROOT / "recipes" / f"{recipe.name}.py"
    return recipe if is_ours or recipe.file else dataclasses.replace(recipe, file=(file or source).resolve())


def _load(file: Path) -> Recipe:
    module = import_file(file, "tunewright_recipe")
    if not isinstance(getattr(module, "RECIPE", None), Recipe):
        raise UserError(f"{file} has no recipe. Give it a line such as RECIPE = Recipe(...).")
    return module.RECIPE
