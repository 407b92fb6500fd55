"""The commands that we suggest for a run which the user has just trained or opened."""

from __future__ import annotations

from pathlib import Path

from recipes.core.config import reward_file
from recipes.core.run import Recipe
from recipes.run_folder.folder import read_record
from recipes.terminal.console import command_line


def command_on_run(command: str, recipe: Recipe, folder: Path, *options: str) -> str:
    """Return a command such as `evaluate` for the run in `folder`, with the code that the user trained it with.

    That code may be the recipe, a reward or the model's own, and no command runs it on a folder's word alone.
    """
    arguments = [f"run={folder}", *options]
    if recipe.file:
        arguments.append(f"recipe={recipe.file}")
    return command_line(command, *arguments, *consent_to(folder))


def consent_to(folder: Path) -> list[str]:
    """Return the argument that lets a command run the code of the run's model or rewards, if they have any."""
    record = read_record(folder)
    if record.model.trust_remote_code or any(reward_file(reward) for reward in record.rewards):
        return ["allow_code=true"]
    return []
