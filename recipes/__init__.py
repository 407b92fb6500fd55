"""Tunewright's code: fine-tune language models, with the same result on any number of devices."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from recipes.core.errors import Interrupted, RunError, TunewrightError, UserError
from recipes.core.plugin import Plugin
from recipes.core.run import Recipe

__all__ = ["Plugin", "Recipe", "RunError", "TunewrightError", "UserError", "train"]

# A user's own recipes/ has this package's name. Its modules are found after ours: on Python's path, and then in
# whatever folder is current. See tunewright/_shared_names.py.
__path__ = [*pkgutil.extend_path(__path__, __name__), "recipes"]


def train(
    recipe: str | Recipe,
    overrides: Sequence[str] | Mapping[Any, Any] = (),
    *,
    dataset: Any = None,
    plugins: Sequence[Plugin] = (),
) -> dict[str, Any]:
    """Do what `tunewright <recipe> <overrides>` does, and return the run's summary.

    `recipe` may also be a `Recipe` of your own, or the .py file that defines one. In place of a list of KEY=VALUE,
    `overrides` may be a `DictConfig` or a dictionary with nested settings, and with keys of your own beside them.
    `dataset` is a `Dataset`, a data frame or a list of dicts. `plugins` run after the config's plugins. The ranks
    are processes of their own, so the calling process never holds a GPU, unless a launcher made it a rank.
    Raises `UserError` for a mistake, and `RunError` for a run that fails or ends far worse than it began.
    """
    from recipes.config.nested_settings import overrides_from_config
    from recipes.config.recipes import find_recipe
    from recipes.pipeline import run_for_caller

    if isinstance(recipe, Mapping):
        raise UserError('train takes the recipe first and the config second, as in train("sft", config).')
    found_recipe = find_recipe(recipe)
    if isinstance(overrides, str):
        raise UserError(f"overrides is a list, with one KEY=VALUE in each item: {overrides.split()}")
    if isinstance(overrides, Mapping):
        overrides = overrides_from_config(found_recipe, overrides)

    environment = dict(os.environ)
    try:
        return run_for_caller(found_recipe, overrides, table=dataset, plugins=plugins)
    except Interrupted as error:
        raise KeyboardInterrupt(str(error)) from None
    finally:
        # Under a launcher this process was a rank, and the trainer left variables that the next run would inherit.
        _restore_environment(environment)


def _restore_environment(saved: Mapping[str, str]) -> None:
    """Make the environment variables equal to `saved` again."""
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved)
