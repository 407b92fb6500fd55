"""What the commands other than training share: options, `json=true` and exit codes."""

from __future__ import annotations

import itertools
import logging
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from typing import Any

from recipes.core.config import Config
from recipes.core.errors import TunewrightError, UserError, did_you_mean
from recipes.data.cache import holding_entries
from recipes.models.hub import limit_hub_traffic
from recipes.run_folder.folder import to_json
from recipes.system.garbage import collect_seldom
from recipes.system.permissions import restoring_umask
from recipes.terminal.console import say, show_error, spell_out_unprintable

# A command's work. It takes the command's own options and the config overrides, and returns the command's report.
# A report whose `ok` is false makes the command exit with 1.
Tool = Callable[[dict[str, str], list[str]], dict[str, Any]]
# Declares an option. A tuple lists its values, with the default first. Anything else is the default, and its type
# says what the option takes: a count, a number, or text that is taken as typed.
Option = tuple[str, ...] | int | float | str

# The options of every command that opens a finished run.
RUN_OPTIONS: dict[str, Option] = {"run": "", "checkpoint": "", "base": "", "allow_code": ("false", "true")}
CLASSES_OPTION: dict[str, Option] = {"classes": ("auto", "false")}
SCHEMA_OPTION: dict[str, Option] = {"schema": "auto"}  # or false, or a file; see `chosen_schema`
# The config keys that say where and how a run's model is loaded.
DEVICE_KEYS = ("devices", "parallel", "precision")
_FOLDER_FLAGS = ("--config-dir", "-cd")  # Hydra's
# Keys of the training commands that people try here, each with the option that they probably mean.
_OPTION_FOR_TRAINING_KEY = {
    "model": "run",
    "model.name": "run",
    "resume": "run",
    "output_dir": "to",
    "quantization": "precision",
}


def run_tool(
    tool: Tool,
    usage: str | None,
    options: Mapping[str, Option],
    argv: Sequence[str],
    *,
    overrides: Sequence[str] = ("",),
) -> int:
    """Run a command with the arguments `argv`, and return its exit code.

    `options` declares the command's own options. Any other argument is passed on as a config override if its key
    starts with one of the prefixes in `overrides`. By default, every key does.
    """
    spell_out_unprintable()
    collect_seldom()
    limit_hub_traffic()
    logging.getLogger("DeepSpeed").disabled = True  # it logs to standard output if it is merely installed
    if "-h" in argv or "--help" in argv:
        say((usage or "").strip())
        return 0

    try:
        values, config_overrides = _parse_arguments(argv, {**options, "json": ("false", "true")}, overrides)
        as_json = values["json"] == "true"
        keeping_stdout_for_json = redirect_stdout(sys.stderr) if as_json else nullcontext()
        with keeping_stdout_for_json, restoring_umask(), holding_entries():
            report = tool(values, config_overrides)
    except TunewrightError as error:
        show_error(error)
        return error.exit_code
    except KeyboardInterrupt:
        return 130

    if as_json:
        print(to_json(report, indent=2))
    if report.get("ok", True):
        return 0
    return 1


def number_or_auto(options: Mapping[str, str], name: str) -> int | None:
    """Return an option such as `batch_size` as a number from 1 up, or None if it is `auto`."""
    value = options[name]
    if value.lower() == "auto":
        return None
    if not _is_whole_number(value) or int(value) == 0:
        raise UserError(f"{name}={value}: expected auto or a whole number from 1 up.")
    return int(value)


def _parse_arguments(
    argv: Sequence[str], options: Mapping[str, Option], override_prefixes: Sequence[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the value of every option, given or default, and the arguments that are config overrides."""
    values = {name: _default_value(option) for name, option in options.items()}
    config_overrides = []
    for previous, argument in itertools.pairwise(["", *argv]):
        name, equals, value = argument.lstrip("+").partition("=")
        is_for_preset = "dataset" in override_prefixes and _serves_users_preset(argument, previous)
        if name in options and equals:
            values[name] = _checked_value(argument, value, options[name])
        elif name.startswith(tuple(override_prefixes)) or is_for_preset:
            config_overrides.append(argument)
        else:
            raise UserError(_unknown_option_message(argument, options, override_prefixes))
    return values, config_overrides


def _serves_users_preset(argument: str, previous: str) -> bool:
    """Return whether an argument gives what a user's dataset preset may need: its folder, or `+` a key of their own."""
    name = argument.partition("=")[0]
    if name in _FOLDER_FLAGS or previous in _FOLDER_FLAGS:
        return True
    section = name.lstrip("+").partition(".")[0]
    return name.startswith("+") and section not in Config.model_fields and not section.startswith("hydra")


def _default_value(option: Option) -> str:
    if isinstance(option, tuple):
        return option[0]
    return str(option)


def _checked_value(argument: str, value: str, option: Option) -> str:
    """Return an option's value, in lower case unless it is free text. Raise `UserError` if the option refuses it."""
    if isinstance(option, str):
        return value
    if isinstance(option, tuple):
        if value.lower() not in option:
            raise UserError(f"{argument}: expected {' or '.join(option)}.")
    elif isinstance(option, int):
        if not _is_whole_number(value):
            raise UserError(f"{argument}: expected a whole number, 0 or more.")
    elif not _is_non_negative_number(value):
        raise UserError(f"{argument}: expected a number, 0 or more.")
    return value.lower()


def _is_whole_number(text: str) -> bool:
    """Return whether the text is a whole number from 0 up that fits in 64 bits."""
    return text.isdecimal() and len(text) < 19


def _is_non_negative_number(text: str) -> bool:
    try:
        return 0 <= float(text) < math.inf
    except ValueError:
        return False


def _unknown_option_message(argument: str, options: Mapping[str, Option], override_prefixes: Sequence[str]) -> str:
    """Say that the command does not take this argument, and list what it does take."""
    name, equals, _ = argument.partition("=")
    if not equals and not name.startswith("-") and name not in options:
        return f"{argument} is not of the form KEY=VALUE. A run is given as run=DIR, and text with spaces in quotes."

    meant = _OPTION_FOR_TRAINING_KEY.get(name, name.lstrip("-+"))
    hint = did_you_mean(meant, options).replace("?", "=?")
    accepted = ", ".join([*options, *override_prefixes])
    return f"{name} is not an option here.{hint} The options are {accepted}, each as KEY=VALUE."
