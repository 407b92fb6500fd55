"""Tells Hydra's flags, such as `-m` and `-cn NAME`, from the overrides among which they are typed."""

from __future__ import annotations

from argparse import ArgumentError, Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from recipes.config.hydra_app import flag_parser
from recipes.config.keys import key_problem
from recipes.core.config import expand_home
from recipes.core.errors import UserError, missing_path
from recipes.core.run import Recipe

_FOLDER_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")
_FLAGS_WITH_VALUE = {*_FOLDER_FLAGS, "--config-name", "-cn", "--cfg", "-c", "--package", "-p", "--info", "-i"}
_HELP_FLAGS = ("--help", "-h", "--hydra-help", "--version")
_FLAGS_WITHOUT_VALUE = {*_HELP_FLAGS, "--multirun", "-m", "--run", "-r", "--resolve", "--shell-completion", "-sc"}


@dataclass(frozen=True)
class Flags:
    """The flags of a command."""

    parsed: Namespace  # by Hydra's own parser

    @property
    def multirun(self) -> bool:
        return self.parsed.multirun

    @property
    def config_name(self) -> str | None:
        """The name of the user's primary config, if there is one."""
        if self.parsed.config_name is None:
            return None
        return self.parsed.config_name.removesuffix(".yaml")

    @property
    def asks_about_config(self) -> bool:
        """Whether the command is to print something about its config, and run nothing."""
        parsed = self.parsed
        return any((parsed.help, parsed.hydra_help, parsed.cfg, parsed.info, parsed.shell_completion))

    def folders(self) -> list[Path]:
        """Return the folders of configs that the flags name. Raise `UserError` for one that does not exist.

        In Hydra, `--config-path` replaces the application's own folder. No recipe works without ours, so here it adds
        a folder, as `--config-dir` does.
        """
        folders = []
        for flag, value in (("--config-path", self.parsed.config_path), ("--config-dir", self.parsed.config_dir)):
            if value is None:
                continue
            folder = Path(expand_home(value))
            if not folder.exists():
                raise UserError(missing_path(flag, str(folder)))
            if not folder.is_dir():
                raise UserError(f"{flag} takes a folder. Write {flag} {folder.parent} --config-name {folder.stem}")
            folders.append(folder.resolve())
        return folders


def split_flags(recipe: Recipe, arguments: Sequence[str]) -> tuple[Flags, list[str]]:
    """Return a command's flags, and its other arguments. Unlike Hydra, accept the two in any order.

    Raise `UserError` for an argument that starts with a dash and is none of Hydra's flags.
    """
    words = []
    others = []
    previous = ""
    for argument in arguments:
        name = argument.partition("=")[0]
        is_flag = name in _FLAGS_WITH_VALUE or name in _FLAGS_WITHOUT_VALUE
        is_value_of_flag = previous in _FOLDER_FLAGS or (previous in _FLAGS_WITH_VALUE and "=" not in argument)
        if is_flag or is_value_of_flag:
            words.append(argument)
        elif argument.startswith("-"):
            key = name.lstrip("-").replace("-", "_")
            advice = key_problem(recipe, key) or f"Write {key}=VALUE."
            raise UserError(f"{name} is not a flag: settings are KEY=VALUE, without dashes.\n{advice}")
        else:
            others.append(argument)
        previous = argument

    try:
        parsed, _ = flag_parser().parse_known_args(words)
    except ArgumentError as error:
        raise UserError(f"{error}. `--hydra-help` explains the flags.") from None
    if not parsed.cfg and (parsed.package or (parsed.resolve and not parsed.help)):
        raise UserError("--resolve and --package change what --cfg prints. Add --cfg job.")
    return Flags(parsed), others
