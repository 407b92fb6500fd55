"""A run from one YAML file, in our keys or in TRL's. It becomes overrides, ahead of the command's own."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from recipes.config.compose import compose
from recipes.config.deepspeed_file import translate_deepspeed
from recipes.config.keys import GROUPS, our_keys
from recipes.config.overrides import key_of, spelt, value_of
from recipes.config.presets import CONF, own_presets
from recipes.config.trl_file import Translation, translate
from recipes.core.config import Config, expand_home
from recipes.core.errors import Problems, UserError, missing_path
from recipes.core.run import Recipe
from recipes.distributed.launcher import deepspeed_settings, find_launcher
from recipes.run_folder.folder import reading_record
from recipes.run_folder.resume import SAME_ROWS_AS, resumed, settings_to_repeat
from recipes.system.secrets import HIDDEN
from recipes.terminal.console import aside

_MOST_BYTES, _MOST_VALUES = 1 << 20, 100_000
_NAMED_BY_GROUP = ("adapter", "quantization", "parallel")
# What a file says of its model or data is not true of another that the command names.
_OF_ITS_DATA = ("path", "mix", "revision", "subset", "data_dir", "split", "eval_split")
_REPLACES = dict.fromkeys(("dataset.path", "dataset.mix", "dataset"), tuple(f"dataset.{key}" for key in _OF_ITS_DATA))
_REPLACES |= dict.fromkeys(("model.name", "model"), ("model.name", "model.revision"))


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [str(key.value) for key, _ in node.value]
        doubled = [name for name in names if names.count(name) > 1]
        if doubled:
            raise yaml.MarkedYAMLError(problem=f"{doubled[0]} is given twice", problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 2e-4 for text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), list("-+0123456789"))


def compose_run(recipe: Recipe, arguments: Sequence[str], *, names_data: bool = False) -> Config:
    """The config that the recipe's command would make of these arguments."""
    return compose(recipe, with_run_file(recipe, arguments), names_data=names_data, resumed=resumed)


def with_run_file(recipe: Recipe, arguments: Sequence[str]) -> list[str]:
    """The overrides that these arguments come to, after those of any DeepSpeed file that the launcher was given."""
    files = [argument for argument in arguments if _is_run_file(argument)]
    overrides = [argument for argument in arguments if argument not in files]
    if files[1:]:
        raise UserError(f"both {files[0]} and {files[1]} describe the run. Name one, and add overrides after it.")
    if files:
        overrides = [*_of_file(recipe, Path(expand_home(files[0])), overrides), *overrides]
    return [*_of_deepspeed(set(map(key_of, overrides))), *overrides]


def _of_file(recipe: Recipe, file: Path, overrides: Sequence[str]) -> list[str]:
    given, tree = {key_of(override): override for override in overrides}, _read(file)
    if isinstance(tree.get("run"), dict):
        with reading_record(file.parent):
            allows_code = value_of(given.get("allow_code", "")).lower() == "true"
            tree = _changes(settings_to_repeat(tree, recipe, file, allows_code=allows_code), recipe)
        tree[SAME_ROWS_AS] = str(file)
    problems = Problems()
    with problems.collecting():
        settings = _in_our_keys(recipe, file, tree, given)
    problems.add(_not_presets(tree))
    with _told_of(file):
        problems.raise_if_any()
    replaced = {key for one in given for key in (one, *_REPLACES.get(one, ()))}
    if value_of(given.get("adapter", "")) == "none":
        replaced |= {key for key in settings if key.startswith("adapter.")}
    settings = {key: value for key, value in settings.items() if key not in replaced}
    secrets = [key for key, value in settings.items() if value == HIDDEN]
    if secrets:
        raise UserError(f"{file} keeps no secrets. Give {', '.join(secrets)} again.")
    return [_override(key, value) for key, value in settings.items()]


def _in_our_keys(recipe: Recipe, file: Path, tree: Mapping[str, Any], given: Mapping[str, str]) -> dict[str, Any]:
    """A file that names its model in TRL's words is TRL's, even if it has some of our keys too."""
    sections = {*GROUPS, *(key.partition(".")[0] for key in our_keys()), "hydra"}
    theirs = {key: value for key, value in tree.items() if key.partition(".")[0] not in sections}
    settings = dict(_flat({key: value for key, value in tree.items() if key not in theirs}))
    if not theirs:
        return settings
    devices = yaml.safe_load(value_of(given["devices"])) if "devices" in given else settings.get("devices")
    is_whole = "model_name_or_path" in theirs or not any(
        key.startswith(("model", "dataset", "train")) for key in settings
    )
    translation = translate(recipe, theirs, is_whole=is_whole, devices=devices)
    _show(f"{file} has TRL's keys", translation, overruled={*settings, *given})
    os.environ.update(translation.environment)
    return translation.settings | settings


def _not_presets(tree: Mapping[str, Any]) -> Iterator[str]:
    """Other tools name their data and their models under the keys that choose our presets."""
    fixes = {
        "dataset": "Name a file or a hub id with dataset.path, or several with dataset.mix.",
        "model": "Name a folder or a hub id with model.name.",
    }
    for group, fix in fixes.items():
        option = tree.get(group)
        folders = filter(None, (CONF, own_presets()))
        if isinstance(option, str) and not any(os.path.isfile(f"{folder}/{group}/{option}.yaml") for folder in folders):  # noqa: PTH113
            yield f"{group}: {option} is not a preset. {fix}"


def _of_deepspeed(given: set[str]) -> list[str]:
    """A run that is continued has its own settings."""
    launcher, found = find_launcher(), deepspeed_settings()
    if launcher is None or found is None or "resume" in given:
        return []
    with _told_of(found.origin):
        translation = translate_deepspeed(found.settings, launcher.world_size, given)
    if translation.lines:
        _show(f"{found.origin} has DeepSpeed's keys", translation, overruled=given)
    return [_override(key, value) for key, value in translation.settings.items() if key not in given]


@contextmanager
def _told_of(origin: Path | str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(*(f"{origin}: {problem}" for problem in error.problems)) from None


def _is_run_file(argument: str) -> bool:
    return argument.lower().endswith((".yaml", ".yml")) and ("=" not in argument or os.path.isfile(argument))  # noqa: PTH113


def _read(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise UserError(missing_path("", str(file)).removeprefix("="))
    if file.stat().st_size > _MOST_BYTES:
        raise UserError(f"{file} is over 1 MiB, too much for a run's settings. Data is given as dataset.path=FILE.")
    try:
        tree = yaml.load(file.read_bytes(), _Loader)
    except (yaml.YAMLError, OSError, ValueError, RecursionError) as error:
        problem = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise UserError(f"{file} cannot be read as YAML: {problem}") from None
    if not isinstance(tree, dict) or not tree:
        raise UserError(f"{file} has no settings. Write them as lines of `key: value`.")
    level, count = [tree], 0
    while level:  # aliases can make a small file endless
        level = [item for one in level for item in (one.values() if isinstance(one, dict) else one)]
        count = count + len(level)
        if count > _MOST_VALUES:
            raise UserError(f"{file} has over {_MOST_VALUES:,} values. Look for an alias that repeats itself.")
        level = [item for item in level if isinstance(item, dict | list)]
    return {str(key): value for key, value in tree.items()}


def _changes(settings: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """A run records every key, but some checks go by which keys a command gives."""
    names_data = bool(settings["dataset"]["path"] or settings["dataset"]["mix"])
    config = compose(recipe, names_data=names_data)
    usual = dict(_flat(config.model_dump())) | dict.fromkeys(config.automatic, "auto")
    return {key: value for key, value in _flat(settings) if key not in usual or usual[key] != value}


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and (not prefix or key.startswith(("plugins.", "hydra."))):
            yield from _flat(value, f"{key}.")
        else:
            yield (key.removesuffix(".name") if prefix[:-1] in _NAMED_BY_GROUP else key), value


def _override(key: str, value: Any) -> str:
    if value is False and key in ("speed", "train.eval_strategy", "train.save_strategy"):  # as YAML reads these words
        value = "off" if key == "speed" else "no"
    if key in GROUPS and isinstance(value, str):
        is_preset = (CONF / key / f"{value}.yaml").is_file() or key not in ("quantization", "parallel")
        return f"{key}={value}" if is_preset else f"{key}.name={spelt(value)}"  # a plugin's
    return f"{key}={spelt(value)}"


def _show(heading: str, translation: Translation, overruled: set[str]) -> None:
    if (launcher := find_launcher()) is None or launcher.rank == 0:
        aside(f"{heading}, which become:")
        for theirs, ours, why in translation.lines:
            shown = " ".join(f"{key}={_shortened(value)}" for key, value in ours.items() if key not in overruled)
            if ours and not shown:
                why = f"{' and '.join(ours)} is set otherwise"
            aside(f"  {theirs} -> " + (f"{shown}  ({why})" if shown and why else shown or f"nothing: {why}"))


def _shortened(value: Any) -> str:
    text = " ".join(value.split()) if isinstance(value, str) else spelt(value)
    return f"{text[:40]}..." if "{%" in text else text
