"""The command that evaluates a run which has just been trained."""

from __future__ import annotations

from pathlib import Path

from recipes.core.config import reward_file
from recipes.core.run import Recipe
from recipes.run_folder.folder import read_record
from recipes.terminal.console import command_line


def command_to_evaluate(recipe: Recipe, folder: Path, *options: str) -> str:
    """Return the command that evaluates the run in `folder`, with the code that the user trained it with.

    That code may be the recipe, a reward or the model's own, and `evaluate` runs none of it on a folder's word alone.
    """
    arguments = [f"run={folder}", *options]
    if recipe.file:
        arguments.append(f"recipe={recipe.file}")
    record = read_record(folder)
    if record.model.trust_remote_code or any(reward_file(reward) for reward in record.rewards):
        arguments.append("allow_code=true")
    return command_line("evaluate", *arguments)
