"""Run files: one YAML file that describes a run, in our keys or in TRL's.

The file's settings become overrides, which go ahead of the command's own.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from recipes.config.deepspeed_file import translate_deepspeed
from recipes.config.keys import GROUPS, config_keys
from recipes.config.nested_settings import as_override, differences_from_defaults, flatten_settings
from recipes.config.overrides import key_of, to_hydra_value, value_of
from recipes.config.presets import CONF
from recipes.config.translation import Translation
from recipes.config.trl_file import translate
from recipes.core.config import expand_home
from recipes.core.errors import Problems, UserError, missing_path
from recipes.core.run import Recipe
from recipes.distributed.launcher import deepspeed_settings, find_launcher
from recipes.run_folder.folder import reading_record
from recipes.run_folder.resume import SAME_ROWS_AS, settings_to_repeat
from recipes.system.secrets import HIDDEN
from recipes.terminal.console import aside

_MOST_BYTES = 1 << 20
_MOST_VALUES = 100_000

# What a file says of its model or data is not true of another that the command names. So each of these keys of the
# command also replaces the listed keys of the file.
_MODEL_SOURCE_KEYS = ("model.name", "model.revision")
_DATA_SOURCE_KEYS = (
    "dataset.path",
    "dataset.mix",
    "dataset.revision",
    "dataset.subset",
    "dataset.data_dir",
    "dataset.split",
    "dataset.eval_split",
)
_ALSO_REPLACES = {
    "model": _MODEL_SOURCE_KEYS,
    "model.name": _MODEL_SOURCE_KEYS,
    "dataset": _DATA_SOURCE_KEYS,
    "dataset.path": _DATA_SOURCE_KEYS,
    "dataset.mix": _DATA_SOURCE_KEYS,
}


class _RunFileLoader(yaml.SafeLoader):
    """A safe YAML loader that refuses a key which is given twice, and reads `2e-4` as a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Build a mapping as PyYAML does, but raise an error if it has the same key twice."""
        names = [str(key.value) for key, _ in node.value]
        for name in names:
            if names.count(name) > 1:
                raise yaml.MarkedYAMLError(problem=f"{name} is given twice", problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 2e-4 for text.
_RunFileLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), list("-+0123456789")
)


def expand_run_file(recipe: Recipe, arguments: Sequence[str], user_folders: Sequence[Path]) -> list[str]:
    """Return a command's arguments as overrides, with any run file among them replaced by its settings.

    The settings of a DeepSpeed file that the launcher was given come first, then the run file's, then the command's.
    The file may name presets that are in `user_folders`.
    """
    files = [argument for argument in arguments if is_run_file(argument)]
    overrides = [argument for argument in arguments if argument not in files]
    if len(files) > 1:
        raise UserError(f"both {files[0]} and {files[1]} describe the run. Name one, and add overrides after it.")

    if files:
        file = Path(expand_home(files[0]))
        overrides = _overrides_from_run_file(recipe, file, overrides, user_folders) + overrides
    given_keys = {key_of(override) for override in overrides}
    return _overrides_from_deepspeed(given_keys) + overrides


def is_run_file(argument: str) -> bool:
    """Return whether an argument names a YAML file. One with `=` in it is an override, unless such a file exists."""
    if not argument.lower().endswith((".yaml", ".yml")):
        return False
    return "=" not in argument or os.path.isfile(argument)  # noqa: PTH113


def _overrides_from_run_file(
    recipe: Recipe, file: Path, command_overrides: Sequence[str], user_folders: Sequence[Path]
) -> list[str]:
    """Return a run file's settings as overrides, leaving out the settings that the command replaces."""
    overrides_by_key = {key_of(override): override for override in command_overrides}
    content = _read_run_file(file)
    if isinstance(content.get("run"), dict):  # only the config.yaml of an earlier run has this section
        content = _settings_of_earlier_run(recipe, file, content, overrides_by_key)

    problems = Problems()
    with problems.collecting():
        settings = _translate_to_our_keys(recipe, file, content, overrides_by_key)
    problems.add(_unknown_preset_problems(content, [CONF, *user_folders]))
    with _naming_in_errors(file):
        problems.raise_if_any()

    settings = _without_replaced(settings, overrides_by_key)
    hidden_keys = [key for key, value in settings.items() if value == HIDDEN]
    if hidden_keys:
        raise UserError(f"{file} keeps no secrets. Give {', '.join(hidden_keys)} again.")
    return [as_override(key, value) for key, value in settings.items()]


def _read_run_file(file: Path) -> dict[str, Any]:
    """Return a run file's content. Raise `UserError` if the file is missing, too large, or no YAML mapping."""
    if not file.is_file():
        raise UserError(missing_path("", str(file)).removeprefix("="))  # no key goes with this path
    if file.stat().st_size > _MOST_BYTES:
        raise UserError(f"{file} is over 1 MiB, too much for a run's settings. Data is given as dataset.path=FILE.")

    try:
        content = yaml.load(file.read_bytes(), _RunFileLoader)
    except (yaml.YAMLError, OSError, ValueError, RecursionError) as error:
        message = str(error).replace('in "<byte string>", ', "at ")
        on_one_line = " ".join(message.split())
        raise UserError(f"{file} cannot be read as YAML: {on_one_line}") from None

    if not isinstance(content, dict) or not content:
        raise UserError(f"{file} has no settings. Write them as lines of `key: value`.")
    if _has_too_many_values(content):
        raise UserError(f"{file} has over {_MOST_VALUES:,} values. Look for an alias that repeats itself.")
    return {str(key): value for key, value in content.items()}


def _has_too_many_values(content: dict[Any, Any]) -> bool:
    """Return whether nested YAML holds over `_MOST_VALUES` values. Aliases can make even a small file endless."""
    count = 0
    containers: list[dict[Any, Any] | list[Any]] = [content]
    while containers:
        container = containers.pop()
        count += len(container)
        if count > _MOST_VALUES:
            return True
        values = container.values() if isinstance(container, dict) else container
        containers.extend(value for value in values if isinstance(value, dict | list))
    return False


def _settings_of_earlier_run(
    recipe: Recipe, file: Path, record: dict[str, Any], overrides_by_key: Mapping[str, str]
) -> dict[str, Any]:
    """Return the settings that repeat an earlier run on the same rows. `record` is the content of its config.yaml."""
    with reading_record(file.parent):
        allows_code = value_of(overrides_by_key.get("allow_code", "")).lower() == "true"
        all_settings = settings_to_repeat(record, recipe, file, allows_code=allows_code)
        settings = differences_from_defaults(all_settings, recipe)
    settings[SAME_ROWS_AS] = str(file)
    return settings


def _translate_to_our_keys(
    recipe: Recipe, file: Path, content: Mapping[str, Any], overrides_by_key: Mapping[str, str]
) -> dict[str, Any]:
    """Return a run file's settings by our dotted keys. Translate any keys of TRL's, and print what they become.

    Also set the environment variables that TRL's keys stand for. Where both set the same thing, our key wins.
    """
    our_sections = {"hydra", *GROUPS}
    our_sections.update(key.partition(".")[0] for key in config_keys())
    our_content = {}
    trl_settings = {}
    for key, value in content.items():
        if key.partition(".")[0] in our_sections:
            our_content[key] = value
        else:
            trl_settings[key] = value

    our_settings = dict(flatten_settings(our_content))
    if not trl_settings:
        return our_settings

    if "devices" in overrides_by_key:
        devices = yaml.safe_load(value_of(overrides_by_key["devices"]))
    else:
        devices = our_settings.get("devices")
    is_whole = _describes_whole_trl_run(trl_settings, our_settings)
    translation = translate(recipe, trl_settings, is_whole=is_whole, devices=devices)

    _show_translation(f"{file} has TRL's keys", translation, overruled_keys={*our_settings, *overrides_by_key})
    os.environ.update(translation.environment)
    return translation.settings | our_settings


def _describes_whole_trl_run(trl_settings: Mapping[str, Any], our_settings: Mapping[str, Any]) -> bool:
    """Return whether a file with keys of TRL's was written for TRL, so that the keys it lacks get TRL's defaults.

    A file that names its model in TRL's words is TRL's, even if it has some of our keys too. So is a file that has none
    of our keys for the model, the data or training.
    """
    if "model_name_or_path" in trl_settings:
        return True
    return not any(key.startswith(("model", "dataset", "train")) for key in our_settings)


def _unknown_preset_problems(content: Mapping[str, Any], folders: Sequence[Path]) -> Iterator[str]:
    """Yield a message for each of a run file's `dataset:` and `model:` that names no preset.

    Other tools name their data and their models under these keys, which here choose presets.
    """
    fixes = {
        "dataset": "Name a file or a hub id with dataset.path, or several with dataset.mix.",
        "model": "Name a folder or a hub id with model.name.",
    }
    for group, fix in fixes.items():
        option = content.get(group)
        if isinstance(option, str) and not _is_preset(group, option, folders):
            yield f"{group}: {option} is not a preset. {fix}"


def _is_preset(group: str, option: str, folders: Sequence[Path]) -> bool:
    """Return whether any of the folders has a preset of this name in a config group."""
    return any(os.path.isfile(f"{folder}/{group}/{option}.yaml") for folder in folders)  # noqa: PTH113


def _without_replaced(settings: Mapping[str, Any], overrides_by_key: Mapping[str, str]) -> dict[str, Any]:
    """Return a run file's settings without those that the command's overrides replace or make meaningless."""
    replaced_keys = set(overrides_by_key)
    for key in overrides_by_key:
        replaced_keys.update(_ALSO_REPLACES.get(key, ()))
    if value_of(overrides_by_key.get("adapter", "")) == "none":
        replaced_keys.update(key for key in settings if key.startswith("adapter."))

    return {key: value for key, value in settings.items() if key not in replaced_keys}


def _overrides_from_deepspeed(given_keys: set[str]) -> list[str]:
    """Return as overrides the DeepSpeed settings that the launcher was given, except for keys that are already given.

    A run that is resumed gets none, since it has its own settings.
    """
    launcher = find_launcher()
    deepspeed = deepspeed_settings()
    if launcher is None or deepspeed is None or "resume" in given_keys:
        return []

    with _naming_in_errors(deepspeed.origin):
        translation = translate_deepspeed(deepspeed.settings, launcher.world_size, given_keys)
    if translation.lines:
        _show_translation(f"{deepspeed.origin} has DeepSpeed's keys", translation, overruled_keys=given_keys)
    return [as_override(key, value) for key, value in translation.settings.items() if key not in given_keys]


@contextmanager
def _naming_in_errors(origin: Path | str) -> Iterator[None]:
    """Put `origin`, such as a file's name, ahead of each problem of a `UserError` that is raised in the block."""
    try:
        yield
    except UserError as error:
        raise UserError(*(f"{origin}: {problem}" for problem in error.problems)) from None


def _show_translation(heading: str, translation: Translation, overruled_keys: set[str]) -> None:
    """Print, on the first rank alone, which of our settings each key of another tool's file becomes.

    `overruled_keys` are our keys that are also set directly, so that their translated values do not apply.
    """
    launcher = find_launcher()
    if launcher is not None and launcher.rank != 0:
        return

    aside(f"{heading}, which become:")
    for their_keys, our_settings, reason in translation.lines:
        aside(f"  {their_keys} -> {_describe_translated(our_settings, reason, overruled_keys)}")


def _describe_translated(our_settings: Mapping[str, Any], reason: str, overruled_keys: set[str]) -> str:
    """Return the words for what another tool's key becomes: our settings that apply, or why there are none."""
    if not our_settings:
        return f"nothing: {reason}"

    applied = [f"{key}={_format_value(value)}" for key, value in our_settings.items() if key not in overruled_keys]
    if not applied:
        return f"nothing: {' and '.join(our_settings)} is set otherwise"

    text = " ".join(applied)
    if reason:
        text += f"  ({reason})"
    return text


def _format_value(value: Any) -> str:
    """Return a setting's value on one line, for display. Of a Jinja template, return only the beginning."""
    text = " ".join(value.split()) if isinstance(value, str) else to_hydra_value(value)
    if "{%" in text:
        return f"{text[:40]}..."
    return text
