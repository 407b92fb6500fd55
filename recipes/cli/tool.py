"""What the commands other than training share: options, `json=true` and exit codes."""

from __future__ import annotations

import logging
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from typing import Any

from recipes.core.errors import TunewrightError, UserError, did_you_mean
from recipes.data.cache import holding_entries
from recipes.models.hub import limit_hub_traffic
from recipes.run_folder.folder import to_json
from recipes.system.garbage import collect_seldom
from recipes.system.permissions import restoring_umask
from recipes.terminal.console import say, show_error, spell_out_unprintable

# Takes the command's own options and the other overrides. Returns its report, in which `ok` may be false.
Tool = Callable[[dict[str, str], list[str]], dict[str, Any]]
# Its values with the default first, or a default: a count, a number, or text that is taken as typed.
Option = tuple[str, ...] | int | float | str
# What every command takes that opens a finished run.
RUN_OPTIONS: dict[str, Option] = {"run": "", "checkpoint": "", "base": "", "allow_code": ("false", "true")}
CLASSES_OPTION: dict[str, Option] = {"classes": ("auto", "false")}
DEVICE_KEYS = ("devices", "parallel", "precision")  # the config's keys that say where and how its model runs
_OF_TRAINING = {"model": "run", "model.name": "run", "resume": "run", "output_dir": "to", "quantization": "precision"}


def run_tool(
    tool: Tool,
    usage: str | None,
    options: Mapping[str, Option],
    argv: Sequence[str],
    *,
    overrides: Sequence[str] = ("",),
) -> int:
    """Run a command and return its exit code. Beside its options, it takes the keys that start as `overrides` do."""
    spell_out_unprintable()
    collect_seldom()
    limit_hub_traffic()
    logging.getLogger("DeepSpeed").disabled = True  # it logs to standard output if it is merely installed
    if {"-h", "--help"} & set(argv):
        say((usage or "").strip())
        return 0
    options = {**options, "json": ("false", "true")}
    chosen = {name: option[0] if isinstance(option, tuple) else str(option) for name, option in options.items()}
    passed_on = []
    try:
        for argument in argv:
            name, equals, value = argument.lstrip("+").partition("=")
            if name in options and equals:
                chosen[name] = _checked(argument, value, options[name])
            elif name.startswith(tuple(overrides)):
                passed_on.append(argument)
            else:
                raise UserError(_not_an_option(argument, options, overrides))
        as_json = chosen["json"] == "true"
        with redirect_stdout(sys.stderr) if as_json else nullcontext(), restoring_umask(), holding_entries():
            report = tool(chosen, passed_on)
    except TunewrightError as error:
        show_error(error)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    if as_json:
        print(to_json(report, indent=2))
    return 0 if report.get("ok", True) else 1


def number_or_auto(options: Mapping[str, str], name: str) -> int | None:
    """An option such as `batch_size` as a number, or None for `auto`."""
    asked = options[name]
    if asked.lower() == "auto":
        return None
    if not _is_whole_number(asked) or int(asked) == 0:
        raise UserError(f"{name}={asked}: expected auto or a whole number from 1 up.")
    return int(asked)


def _checked(argument: str, value: str, option: Option) -> str:
    if isinstance(option, str):
        return value
    if isinstance(option, tuple):
        if value.lower() not in option:
            raise UserError(f"{argument}: expected {' or '.join(option)}.")
    elif isinstance(option, int):
        if not _is_whole_number(value):
            raise UserError(f"{argument}: expected a whole number, 0 or more.")
    elif not _is_amount(value):
        raise UserError(f"{argument}: expected a number, 0 or more.")
    return value.lower()


def _is_whole_number(text: str) -> bool:
    """Whether it is one from 0 up that fits in 64 bits."""
    return text.isdecimal() and len(text) < 19


def _is_amount(text: str) -> bool:
    try:
        return 0 <= float(text) < math.inf
    except ValueError:
        return False


def _not_an_option(argument: str, options: Mapping[str, Option], overrides: Sequence[str]) -> str:
    name, equals, _ = argument.partition("=")
    if not equals and not name.startswith("-") and name not in options:
        return f"{argument} is not of the form KEY=VALUE. A run is given as run=DIR, and text with spaces in quotes."
    hint = did_you_mean(_OF_TRAINING.get(name, name.lstrip("-+")), options).replace("?", "=?")
    return (
        f"{name} is not an option here.{hint} The options are {', '.join([*options, *overrides])}, each as KEY=VALUE."
    )
