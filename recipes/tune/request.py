"""What a `tune` command asks for, and the configs of the ordinary runs that follow from its arguments."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from recipes.cli.arguments import open_command
from recipes.cli.run_file import is_run_file
from recipes.config.command import Command
from recipes.config.overrides import key_of, value_of
from recipes.core.config import Config
from recipes.core.errors import Problems, UserError
from recipes.core.run import Recipe
from recipes.distributed.launcher import find_launcher

_KEYS_OF_THE_SEARCH = ("output_dir", "fresh", "objective")  # they say nothing of a single run
_HYDRAS_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir")


@dataclass(frozen=True)
class Request:
    """A recipe with the arguments that were typed for it."""

    recipe: Recipe
    arguments: tuple[str, ...]
    config: Config  # of all the arguments
    given: frozenset[str]  # the keys to which the command gives a value other than `auto`

    def run_config(self, *, without: Collection[str], settings: Mapping[str, str]) -> Config:
        """Return the config of the ordinary run that the arguments describe without some keys, and with `settings`."""
        left_out = {*without, *_KEYS_OF_THE_SEARCH}
        added = [f"{key}={value}" for key, value in settings.items()]
        with open_command(self.recipe, self.arguments) as (command, reader):
            kept = [override for override in command.overrides if key_of(override) not in left_out]
            command = replace(command, overrides=(*kept, *(f"++{override}" for override in added)))
            config = reader.read_without_running(command, command.for_hydra())

        arguments = [argument for argument in self.arguments if key_of(argument) not in left_out]
        if any(map(is_run_file, arguments)):  # the file may have the keys that are left out
            arguments = kept
        return config.with_values({"arguments": (*arguments, *added), "output_dir": None, "fresh": False})


def read_request(recipe: Recipe, arguments: list[str]) -> Request:
    """Read a recipe's arguments. Raise `UserError` for any that a run takes and a search cannot."""
    with open_command(recipe, arguments) as (command, reader):
        _check_command(command)
        config = reader.read_without_running(command, command.for_hydra())
    if config.trainer_settings.get("push_to_hub"):
        raise UserError("a search uploads nothing. Leave out train.push_to_hub, and upload the winner with `export`.")
    given = frozenset(key_of(override) for override in command.overrides if value_of(override) != "auto")
    return Request(recipe, tuple(arguments), config, given)


def _check_command(command: Command) -> None:
    problems = Problems()
    if command.is_sweep:
        problems.add(["tune chooses the values to try by itself. Leave out -m, and give each key one value."])
    if command.sets("resume"):
        problems.add(["a search is continued by the same command again. Leave out resume=."])
    for key in _HYDRAS_FOLDERS:
        if command.sets(key):
            problems.add([f"{key} names no folder of a search. Leave it out, and give output_dir=."])
    launcher = find_launcher()
    if launcher and launcher.world_size > 1:
        problems.add([f"tune starts its own processes, on one machine. Start it without {launcher.name}."])
    problems.raise_if_any()
