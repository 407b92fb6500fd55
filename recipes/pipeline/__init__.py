"""A run from start to end, the same for every recipe.

    checks.py         check the config, and outline the plan                  once, before CUDA is touched
    preparation.py    prepare the data, and complete the plan
    stages.py         claim the folder, and start the ranks
    rank.py           build the trainer, train, and save                      in every rank
    stages.py         write the card and the report                           rank 0
    ending.py         write down and tell of a run that does not finish

Under a launcher the ranks exist already. They join each other after the checks, and one on each node prepares the data.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from recipes.cli.arguments import open_command
from recipes.cli.recipe_command import run_command, run_once
from recipes.cli.sweep import SweepJob
from recipes.config.compose import files_of_current_job
from recipes.config.recipes import find_recipe
from recipes.core.config import Config
from recipes.core.errors import TunewrightError
from recipes.core.plugin import Plugin
from recipes.core.run import Recipe
from recipes.distributed.group import time_of_first_rank
from recipes.pipeline.stages import run_recipe
from recipes.report.sweep import close_sweep
from recipes.run_folder.schema import Summary
from recipes.terminal.console import show_error


def run_as_command(named: str | Recipe) -> NoReturn:
    """Run a recipe with the overrides on this process's command line, and exit with the run's exit code."""
    try:
        recipe = find_recipe(named, Path(sys.argv[0]))
    except TunewrightError as error:
        show_error(error)
        sys.exit(error.exit_code)
    sys.exit(run_command(recipe, functools.partial(run_recipe, recipe), close_sweep, sys.argv[1:]))


def run_for_caller(
    recipe: Recipe, arguments: Sequence[str], *, table: Any, plugins: Sequence[Plugin]
) -> dict[str, Any]:
    """Carry out the one run that these arguments describe, in processes of its own, and return its summary."""
    callers_files = files_of_current_job()  # the caller may be a Hydra application, and name its own folder for the run

    def run(config: Config, *, job: SweepJob | None = None) -> Summary:
        config = config.with_values({"hydra_files": (*config.hydra_files, *callers_files)})
        return run_recipe(recipe, config, job=job, table=table, plugins=plugins, keep_process_clean=True)

    with open_command(recipe, arguments, names_data=table is not None, clock=time_of_first_rank) as (command, reader):
        command.refuse_sweep()
        return run_once(command, reader, run).stored


def execute(
    recipe: Recipe,
    config: Config,
    *,
    table: Any = None,
    plugins: Sequence[Plugin] = (),
    keep_process_clean: bool = False,
) -> dict[str, Any]:
    """Call `run_recipe`, and return the run's summary.json as a plain dictionary."""
    return run_recipe(recipe, config, table=table, plugins=plugins, keep_process_clean=keep_process_clean).stored
