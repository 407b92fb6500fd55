"""Turns overrides as people type them into overrides that Hydra's grammar accepts."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from recipes.config.keys import GROUPS, key_problem
from recipes.config.presets import own_presets
from recipes.core.errors import Problems, UserError
from recipes.core.run import Recipe
from recipes.system.secrets import HUB_TOKEN, is_secret_name

_OVERRIDE = re.compile(r"(?P<prefix>\+{0,2}|~)(?P<key>[\w$./@-]+)(=(?P<value>.*))?", re.DOTALL)
# Values of these keys are taken as typed: `007`, `a=b.json`, `data[1].csv` and `数据.jsonl` are all just names.
_NAMES = {"model.name", "model.revision", "model.chat_template", "dataset.path", "dataset.eval_path", "output_dir"}
_NAMES |= {"dataset.revision", "resume", "teacher.name", "teacher.revision", "dataset.image_root", "same_rows_as"}
_MAY_BE_NONE = ("adapter", "quantization")
_PROSE = {"dataset.system_prompt", "dataset.separator", "dataset.sheet", "dataset.encoding", "hardware"}
_PROSE |= {"dataset.prompt", "dataset.completion"}
_LISTS_OF_COLUMNS = ("dataset.completion", "dataset.ignore_columns")
_NAMING_DATA = {"dataset", "dataset.path", "dataset.mix", "experiment", "resume"}


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def value_of(override: str) -> str:
    """As it was typed."""
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", _value_for_hydra(override))


def as_typed(override: str) -> str:
    """Without the prefix and the quotes that `normalise` gave it."""
    if key_of(override) in _NAMES:
        return f"{key_of(override)}={value_of(override)}"
    return override.removeprefix("++")


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def literal(text: str) -> str:
    """Quoted so that Hydra fills nothing in."""
    return quote(re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text))


def spelt(value: Any) -> str:
    """Any value of a YAML file, in Hydra's grammar."""
    if isinstance(value, dict):
        escaped = {re.sub(r"([\\()\[\]{}:=, ])", r"\\\1", str(key)): item for key, item in value.items()}
        return "{" + ",".join(f"{key}:{spelt(item)}" for key, item in escaped.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(spelt, value)) + "]"
    return json.dumps(value) if isinstance(value, bool | int | float | None) else literal(str(value))


def is_filled_in(override: str) -> bool:
    """Whether its value has an interpolation that is not escaped."""
    return bool(re.search(r"(?<!\\)(\\\\)*\$\{", _value_for_hydra(override)))


def is_sweep(override: str) -> bool:
    parsed = _parse(override)
    return parsed is not None and parsed.is_sweep_override()


def normalise(recipe: Recipe, overrides: Sequence[str], *, sweep: bool = False, names_data: bool = False) -> list[str]:
    """Check every key, quote what needs it, and add the bundled sample if no data is named."""
    problems = Problems()
    normalised = []
    for override in overrides:
        with problems.collecting():
            normalised.append(_normalise(recipe, override, sweep))
    problems.raise_if_any()
    if not names_data and _NAMING_DATA.isdisjoint(map(key_of, normalised)):
        others = (f"++{one}" for one in recipe.for_sample if key_of(one) not in map(key_of, normalised))
        normalised = ["dataset=sample", *others, *normalised]
    return normalised


def with_own_presets(overrides: Sequence[str]) -> list[str]:
    """As Hydra is to get them. This is no part of what names a run or a sweep, since the folder may move."""
    if (own := own_presets()) is None or "hydra.searchpath" in map(key_of, overrides):
        return list(overrides)
    return [*overrides, f"hydra.searchpath=[{literal(f'file://{own}')}]"]


def _normalise(recipe: Recipe, override: str, sweep: bool) -> str:
    match = _OVERRIDE.fullmatch(override)
    if HUB_TOKEN.search(override):
        raise UserError("an override holds a hub token. Set HF_TOKEN or run `hf auth login` instead.")
    if not match or (match["value"] is None and match["prefix"] != "~"):
        fix = "A data file is given as dataset.path=FILE, and settings in a .yaml file."
        raise UserError(f"{override} is not of the form KEY=VALUE. {fix}")
    prefix, key, value = match["prefix"], match["key"], match["value"]
    if key in GROUPS:
        _check_option(key, value)
    if key == "experiment" and prefix != "~":
        return f"+experiment={value}"
    if key in GROUPS or prefix == "~" or "/" in key:
        return override
    problem = key_problem(recipe, key)
    if problem:
        raise UserError(problem)
    if sweep and is_secret_name(key) and "${" not in value:
        raise UserError(f"Hydra writes a sweep's overrides to a file. Give the secret as '{key}=${{oc.env:NAME}}'.")
    # The key is known to exist, so it makes no difference whether the YAML lists it or the user typed the `+`.
    return f"++{key}={_value(key, value, sweep)}"


def _check_option(group: str, option: str | None) -> None:
    if option in ("null", ""):
        raise UserError(
            f"{group}={option} is not an option.{' Did you mean none?' * (group in _MAY_BE_NONE)} `--help` lists them."
        )
    if option is None or (_parse(f"{group}={option}") and "/" not in option and not Path(option).suffix[1:].isalpha()):
        return
    key = {"model": "model.name", "dataset": "dataset.path"}.get(group)
    if key:
        raise UserError(f"{group}= takes a preset. For your own, use {key}={option}")
    if not _parse(f"{group}={option}"):
        raise UserError(f"{group}={option} is not an option. `--help` lists them.")


def _value(key: str, value: str, sweep: bool) -> str:
    parsed = _parse(f"key={value}")
    if parsed and (value == "null" or value[:1] in ("'", '"')):
        return value
    if key in _LISTS_OF_COLUMNS and parsed and re.fullmatch(r"\['.*'\]", value, re.DOTALL):
        return value
    if key in _LISTS_OF_COLUMNS and re.fullmatch(r"\[[^{}]+\]", value):  # whatever letters their names have
        return "[" + ",".join(literal(name.strip().strip("'\"")) for name in value[1:-1].split(",")) + "]"
    if key in _PROSE or (key.startswith("dataset.columns.") and not sweep):
        return literal(value)
    if key in _NAMES and (not sweep or _exists(value)):
        return literal(value)
    if key in _NAMES or not parsed:
        if not sweep or ("${" in value and key not in _NAMES):
            return quote(value)
        if parsed and parsed.is_sweep_override() and value.endswith(")"):
            return value  # one of Hydra's functions, such as choice(a,b)
        return ",".join(map(literal, value.split(",")))
    if parsed.is_sweep_override() and not sweep:
        raise UserError(f"{key}={value} has several values. Add -m to sweep over them, or write a list as [{value}].")
    return value


def _value_for_hydra(override: str) -> str:
    parsed = _parse(override)
    return str(parsed.value()) if parsed and not parsed.is_sweep_override() else override.partition("=")[2]


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError, ValueError):
        return False


def _parse(override: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException:
        return None
