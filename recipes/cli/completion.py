"""Tab completion, through Hydra's: `-sc install=SHELL` prints a script, which then calls `-sc query=SHELL`."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress

from recipes.config.choices import Choices
from recipes.config.compose import open_hydra_for
from recipes.config.flags import split_flags
from recipes.config.keys import known_keys
from recipes.config.recipes import DEFAULT_RECIPE, find_recipe
from recipes.core.config import RECIPES
from recipes.core.errors import UserError
from recipes.core.run import Recipe
from recipes.terminal.console import SCRIPT_VARIABLE

_REQUEST = re.compile(r"(install|uninstall|query)=(bash|zsh|fish)")
# The part of a typed line that comes before the command's name.
_PROGRAM = re.compile(r"\s*(\S*python[\d.]*\s+-m\s+(recipes\.|tunewright\s+)|\S+\s+)")
_COMMANDS_WITH_A_CONFIG = (*RECIPES, "plan", "preview", "download")
# Hydra's script completes `python FILE.py` alone. This one, for bash and zsh, takes its place for `python -m`.
_FOR_PYTHON = """\
_tunewright_python() {
    if [[ ${COMP_WORDS[1]} == -m && ${COMP_WORDS[2]} =~ ^(recipes\\..+|tunewright)$ ]]; then
        COMPREPLY=($(COMP_LINE=$COMP_LINE "${COMP_WORDS[0]}" -m tunewright -sc query=bash))
    fi
}
complete -o nospace -o default -F _tunewright_python python python3"""


def shell_completion(arguments: Sequence[str], commands: Collection[str] = ()) -> None:
    """Print the answer to a request such as `install=bash`. `commands` are the names that may follow `tunewright`."""
    request = _REQUEST.fullmatch(" ".join(arguments))
    if request is None:
        raise UserError('-sc takes install=bash, zsh or fish, as in: eval "$(tunewright -sc install=bash)"')
    action, shell = request.groups()
    if action == "query":
        with suppress(UserError):  # a line with a mistake in it has no completions
            _answer(os.environ.get("COMP_LINE", ""), shell, commands)
        return

    recipe = find_recipe(DEFAULT_RECIPE)
    flags, _ = split_flags(recipe, [])
    with open_hydra_for(recipe, flags, []) as app:
        app.shell_completion(request[0])
    if shell != "fish" and SCRIPT_VARIABLE not in os.environ:
        print(_FOR_PYTHON if action == "install" else "complete -r python python3")


def _answer(line: str, shell: str, commands: Collection[str]) -> None:
    """Print the words that may take the place of the last one in a typed line."""
    *earlier, word = re.split(r"\s+", _PROGRAM.sub("", line, count=1))
    if not earlier:
        print("\n".join(f"{name} " for name in commands if name.startswith(word)))
        return

    command, *arguments = earlier
    if command not in _COMMANDS_WITH_A_CONFIG:
        return
    recipe = _recipe_of(command, arguments)
    flags, overrides = split_flags(recipe, arguments)
    with open_hydra_for(recipe, flags, overrides) as app:
        # Hydra is given only the words that choose files. It might refuse others, which we quote for it in a run.
        choices = Choices(app, [override for override in overrides if "=" in override])
        os.environ["COMP_LINE"] = " ".join(["tunewright", "-m", *choices.overrides, word])
        app.shell_completion(f"query={shell}")

    if "." in word:  # TRL's and PEFT's keys are in no file, so Hydra does not know them
        keys = sorted(known_keys(recipe) - app.defaults_list(choices.overrides).keys())
        print("\n".join(f"{key}=" for key in keys if key.startswith(word)))


def _recipe_of(command: str, arguments: Sequence[str]) -> Recipe:
    """Return the built-in recipe that a typed line is about. A user's file is not run for a completion."""
    for name in RECIPES:
        if command == name or f"recipe={name}" in arguments:
            return find_recipe(name)
    return find_recipe(DEFAULT_RECIPE)
