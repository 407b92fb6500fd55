"""What the commands other than training share: options, `json=true` and exit codes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from typing import Any

from recipes.core.errors import TunewrightError, UserError
from recipes.core.folder import to_json
from recipes.core.terminal import say, show_error, spell_out_unprintable

# Takes the command's own options and the other overrides. Returns its report, in which `ok` may be false.
Tool = Callable[[dict[str, str], list[str]], dict[str, Any]]


def run_tool(tool: Tool, usage: str | None, options: Mapping[str, Sequence[str] | int], argv: Sequence[str]) -> int:
    """Run a command and return its exit code. An option has its values, the default first, or a default count."""
    spell_out_unprintable()
    if {"-h", "--help"} & set(argv):
        say((usage or "").strip())
        return 0
    options = {**options, "json": ("false", "true")}
    chosen = {name: str(values) if isinstance(values, int) else values[0] for name, values in options.items()}
    overrides = []
    try:
        for argument in argv:
            name, _, value = argument.lstrip("+").partition("=")
            if name in options:
                chosen[name] = _checked(argument, value.lower(), options[name])
            else:
                overrides.append(argument)
        as_json = chosen["json"] == "true"
        with redirect_stdout(sys.stderr) if as_json else nullcontext():
            report = tool(chosen, overrides)
    except TunewrightError as error:
        show_error(error)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    if as_json:
        print(to_json(report, indent=2))
    return 0 if report.get("ok", True) else 1


def _checked(argument: str, value: str, values: Sequence[str] | int) -> str:
    if isinstance(values, int):
        if not (value.isdecimal() and len(value) < 19):
            raise UserError(f"{argument}: expected a whole number, 0 or more.")
    elif value not in values:
        raise UserError(f"{argument}: expected {' or '.join(values)}.")
    return value
