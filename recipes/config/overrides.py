"""Turns overrides as people type them into overrides that Hydra's grammar accepts."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from recipes.core.errors import Problems, UserError
from recipes.system.secrets import HUB_TOKEN

_OVERRIDE = re.compile(r"(?P<prefix>\+{0,2}|~)(?P<key>[\w$./@-]+)(=(?P<value>.*))?", re.DOTALL)
# Values of these keys are taken as typed: `007`, `a=b.json`, `data[1].csv` and `数据.jsonl` are all just names.
_NAME_KEYS = {
    "model.name",
    "model.revision",
    "model.chat_template",
    "dataset.path",
    "dataset.eval_path",
    "dataset.corrections",
    "dataset.revision",
    "dataset.image_root",
    "teacher.name",
    "teacher.revision",
    "output_dir",
    "resume",
    "same_rows_as",
    "hardware",
}
# Values of these keys are free text, in which a comma does not start a sweep.
_TEXT_KEYS = {
    "dataset.system_prompt",
    "dataset.separator",
    "dataset.sheet",
    "dataset.encoding",
    "dataset.prompt",
    "dataset.completion",
    "notes",
}
# Values of these keys may be lists of names, which may have any characters.
_NAME_LIST_KEYS = ("dataset.completion", "dataset.ignore_columns", "tags")
_GROUPS_WITH_NONE = ("adapter", "quantization")
# For each group, the key that takes a path or a hub id in place of a preset.
_PATH_KEYS = {"model": "model.name", "dataset": "dataset.path"}


def key_of(override: str) -> str:
    """Return the key of an override, without a leading `+` or `~`."""
    return override.lstrip("+~").partition("=")[0]


def value_of(override: str) -> str:
    """Return the value of an override as it was typed, undoing the quotes and escapes that `quote_literally` adds."""
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", _unquoted_value(override))


def quote(text: str) -> str:
    """Quote text as one string of Hydra's grammar. Hydra still resolves any `${...}` in it."""
    return QuotedString(text, Quote.single).with_quotes()


def quote_literally(text: str) -> str:
    """Quote text as one string of Hydra's grammar, and escape each `${` so that Hydra resolves nothing."""
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # double the backslashes before `${`, and add one
    return quote(escaped)


def to_hydra_value(value: Any) -> str:
    """Return any value that a YAML file can hold as the text of an override's value."""
    if isinstance(value, dict):
        items = {_escape_dict_key(str(key)): item for key, item in value.items()}
        return "{" + ",".join(f"{key}:{to_hydra_value(item)}" for key, item in items.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(to_hydra_value(item) for item in value) + "]"
    if isinstance(value, bool | int | float | None):
        return json.dumps(value)
    return quote_literally(str(value))


def _escape_dict_key(key: str) -> str:
    """Put a backslash before each character that is special to Hydra, whose dictionary keys cannot be quoted."""
    return re.sub(r"([\\()\[\]{}:=, ])", r"\\\1", key)


def is_sweep(override: str) -> bool:
    """Return whether the override gives several values to sweep over, as `key=1,2` does."""
    parsed = _parse(override)
    return parsed is not None and parsed.is_sweep_override()


def check_form(overrides: Sequence[str]) -> None:
    """Raise `UserError` with each override that is not of the form KEY=VALUE or ~KEY, or that holds a hub token."""
    problems = Problems()
    for override in overrides:
        match = _OVERRIDE.fullmatch(override)
        if HUB_TOKEN.search(override):
            problems.add(["an override holds a hub token. Set HF_TOKEN or run `hf auth login` instead."])
        elif not match or (match["value"] is None and match["prefix"] != "~"):
            fix = "A data file is given as dataset.path=FILE, and settings in a .yaml file."
            problems.add([f"{override} is not of the form KEY=VALUE. {fix}"])
    problems.raise_if_any()


def check_group_option(override: str) -> None:
    """Raise `UserError` if `group=option` cannot name a preset: it is null, malformed, or a path for `model=`."""
    if override.startswith("~"):
        return
    group = key_of(override)
    option = override.partition("=")[2]
    if option in ("null", ""):
        hint = " Did you mean none?" if group in _GROUPS_WITH_NONE else ""
        raise UserError(f"{group}={option} is not an option.{hint} `--help` lists them.")

    parsed = _parse(f"{group}={option}")
    looks_like_path = "/" in option or Path(option).suffix[1:].isalpha()
    if group in _PATH_KEYS and (parsed is None or looks_like_path):
        raise UserError(f"{group}= takes a preset. For your own, use {_PATH_KEYS[group]}={option}")
    if parsed is None or isinstance(parsed.value(), int | float | dict):
        raise UserError(f"{group}={option} is not an option. `--help` lists them.")


def value_override(override: str, *, sweep: bool, is_filled_in: bool = False) -> str:
    """Return an override that sets or deletes a value, in Hydra's grammar.

    A path or free text is taken as typed, unless `is_filled_in` says that Hydra is to resolve its `${...}`.
    """
    if override.startswith("~"):
        return override
    key = key_of(override)
    value = override.partition("=")[2]
    quote_text = quote if is_filled_in else quote_literally
    return f"++{key}={_quote_value(key, value, sweep, quote_text)}"


def _quote_value(key: str, value: str, sweep: bool, quote_text: Callable[[str], str]) -> str:
    """Return a typed value with the quotes that Hydra needs in order to read it as the user meant it."""
    parsed = _parse(f"key={value}")
    if parsed and (value == "null" or value.startswith(("'", '"'))):
        return value
    if key in _NAME_LIST_KEYS and not (parsed and parsed.is_sweep_override()):
        if parsed and re.fullmatch(r"\['.*'\]", value, re.DOTALL):  # its names are quoted already
            return value
        if re.fullmatch(r"\[[^{}]+\]", value):
            return _quote_name_list(value)
    if key in _TEXT_KEYS or (key.startswith("dataset.columns.") and not sweep):
        return quote_text(value)

    if key in _NAME_KEYS:
        if sweep and not _path_exists(value):  # a file may have a comma in its name
            return _quote_sweep(value, parsed, quote_text)
        return quote_text(value)
    if not parsed:
        if sweep and "${" not in value:
            return _quote_sweep(value, parsed, quote_text)
        return quote(value)
    if parsed.is_sweep_override() and not sweep:
        raise UserError(f"{key}={value} has several values. Add -m to sweep over them, or write a list as [{value}].")
    return value


def _quote_name_list(value: str) -> str:
    """Quote each name in `[a, b]`, since a name may have characters that Hydra's grammar refuses."""
    names = [name.strip().strip("'\"") for name in value[1:-1].split(",")]
    return to_hydra_value(names)


def _quote_sweep(value: str, parsed: Override | None, quote_text: Callable[[str], str]) -> str:
    """Quote each of a sweep's comma-separated values. Leave a function of Hydra's, such as `choice(a,b)`, as it is."""
    if parsed and parsed.is_sweep_override() and value.endswith(")"):
        return value
    return ",".join(quote_text(item) for item in value.split(","))


def _unquoted_value(override: str) -> str:
    """Return the value as Hydra parses it, without quotes. A sweep or a malformed value is returned as it stands."""
    parsed = _parse(override)
    if parsed and not parsed.is_sweep_override():
        return str(parsed.value())
    return override.partition("=")[2]


def _path_exists(path: str) -> bool:
    """Return whether the text names a file or folder. Text that cannot be a path at all names none."""
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError, ValueError):
        return False


def _parse(override: str) -> Override | None:
    """Return Hydra's reading of an override, or None if its grammar refuses the override."""
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException:
        return None
