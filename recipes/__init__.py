"""Tunewright: fine-tune language models by SFT and DPO, with the same result on any number of devices."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from recipes.core.errors import Interrupted, RunError, TunewrightError, UserError
from recipes.core.plugin import Plugin
from recipes.core.run import Recipe

__all__ = ["Plugin", "Recipe", "RunError", "TunewrightError", "UserError", "train"]


def train(
    recipe: str | Recipe, overrides: Sequence[str] = (), *, dataset: Any = None, plugins: Sequence[Plugin] = ()
) -> dict[str, Any]:
    """Do what `python -m recipes.<recipe> <overrides>` does, and return the run's summary.

    `recipe` may also be a `Recipe` of your own, or the .py file that has it.
    `dataset` is a `Dataset`, a data frame or a list of dicts. `plugins` run after those of the config. The ranks
    are processes of their own, so this one never holds a GPU, unless a launcher made it a rank.
    Raises `UserError` or `RunError`, the latter also for a run that ends far worse than it began.
    """
    from recipes.cli.run_file import compose_run
    from recipes.config.recipes import find_recipe
    from recipes.pipeline import execute

    chosen = find_recipe(recipe)
    if isinstance(overrides, str):
        raise UserError(f"overrides is a list, with one KEY=VALUE in each item: {overrides.split()}")
    environment = dict(os.environ)
    try:
        config = compose_run(chosen, overrides, names_data=dataset is not None)
        return execute(chosen, config, table=dataset, plugins=plugins, keep_process_clean=True)
    except Interrupted as error:
        raise KeyboardInterrupt(str(error)) from None
    finally:  # under a launcher this process was a rank, and the trainer left settings that the next run would inherit
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
