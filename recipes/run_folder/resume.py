"""Continuing or repeating a run from its config.yaml, which is read as data and never resolved.

`resume=DIR` continues a run. `resume=DIR fresh=true` repeats it, and so does its config.yaml given as a run file.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from recipes.config.overrides import key_of
from recipes.config.plugins import provided
from recipes.config.presets import is_built_in
from recipes.core.config import EPOCHS, Config
from recipes.core.errors import UserError, missing_path
from recipes.core.layout import ParallelLayout
from recipes.core.run import Recipe, Run
from recipes.run_folder.folder import (
    CHECKPOINTS,
    CONFIG,
    finished_summary,
    is_run_folder,
    read_record,
    reading_record,
)
from recipes.run_folder.migrate import keys_left_to_the_rules, migrated_record
from recipes.run_folder.paths import with_current_paths
from recipes.run_folder.schema import KEYS_THAT_CHANGE_THE_ROWS, RunRecord, Summary, flatten, risky_settings
from recipes.system.secrets import HIDDEN
from recipes.terminal.console import command_line

SAME_ROWS_AS = "same_rows_as"

# The keys and sections that do not change what a run computes.
_KEYS_THAT_KEEP_THE_RESULT = {
    "resume",
    "output_dir",
    "allow_code",
    "force",
    "fresh",
    "checkpoint_minutes",
    "curve_points",
    "keep_optimizer",
    "devices",
    "parallel",
    "speed",
    "train.micro_batch_size",
    "objective",
    "tags",
    "notes",
}
# A folder must not be able to allow its own code, nor to say where the run writes.
_NEVER_FROM_A_FOLDER = {"resume", "allow_code", "output_dir", "fresh", "force", "hardware", "needs", SAME_ROWS_AS}


def with_resumed_settings(tree: dict[str, Any], recipe: Recipe, given: Collection[str]) -> dict[str, Any]:
    """Return the composed config `tree` with the resumed run's value for each key that the command has not `given`."""
    folder = Path(str(tree["resume"])).expanduser()
    if not folder.exists():
        raise UserError(missing_path("resume", str(folder)))
    if not is_run_folder(folder):
        raise UserError(f"resume={folder} is not a run's folder.")

    with reading_record(folder):
        record = read_record(folder)
        settings = _settings_for_this_machine(record, recipe, folder)
        if tree["fresh"]:
            _set_back_to_auto(settings, record)
        usable = {name: value for name, value in settings.items() if name in tree and name not in _NEVER_FROM_A_FOLDER}
        stored = _without_given(usable, given)
        risks = _risks(stored, tree["plugins"])
        if any((folder / CHECKPOINTS).glob("checkpoint-*/**/*_states.pt")):
            risks.append("DeepSpeed's pickled state")

    if tree["output_dir"] and not tree["fresh"] and Path(tree["output_dir"]).resolve() != folder.resolve():
        raise UserError(
            "a run continues in its own folder. Copy that and resume the copy, or add fresh=true to repeat it."
        )
    if risks and tree["allow_code"] is not True:
        raise UserError(
            f"continuing {folder} would run code or send data, through {'; '.join(risks)}. "
            "If you trust where the folder came from, add allow_code=true."
        )
    secrets = [key for key, value in flatten(stored).items() if value == HIDDEN]
    if secrets:
        raise UserError(f"{CONFIG} keeps no secrets. Give {', '.join(secrets)} again.")
    return _merged(tree, stored) | {"output_dir": tree["output_dir"] or str(folder)}


def settings_to_repeat(stored: dict[str, Any], recipe: Recipe, file: Path, *, allows_code: bool) -> dict[str, Any]:
    """Return the settings for a new run whose run file is an earlier run's config.yaml, with the content `stored`."""
    record = migrated_record(stored)
    settings = _settings_for_this_machine(record, recipe, file)
    for name in record.run.derived:
        settings["train"].pop(name, None)
    _set_back_to_auto(settings, record)

    risks = _risks(settings, plugins_of_command={})
    if risks and not allows_code:
        raise UserError(
            f"repeating {file} would run code or send data, through {'; '.join(risks)}. "
            "If you trust where it came from, add allow_code=true."
        )

    dataset = settings["dataset"]
    if os.path.isfile(dataset["path"] or ""):  # noqa: PTH113 (Path.is_file fails on a name that is too long)
        dataset.update(subset=None, data_dir=None)  # these came from a preset, and play no part for a file
    settings["plugins"] = {name: entry for name, entry in settings["plugins"].items() if not is_built_in(entry)}
    return settings


def with_recorded_reasons(config: Config) -> Config:
    """Give a run that is continued the reasons for those of its settings that a rule chose when it began."""
    if not config.resume or config.fresh:
        return config
    given = set(config.given)
    if "train.max_steps" in given:
        given.add(EPOCHS)
    reasons = read_record(Path(config.resume)).run.auto_settings
    return config.with_values({"reasons": {key: reason for key, reason in reasons.items() if key not in given}})


def finished_already(config: Config) -> Summary | None:
    """Return the summary of a finished run, if the command asks only to continue that run."""
    if not config.resume or config.fresh or not all(_keeps_the_result(key) for key in config.given):
        return None
    return finished_summary(Path(config.resume))


def _keeps_the_result(key: str) -> bool:
    """Return whether a command may give this key beside `resume=` without asking for another result.

    That is so of a user's own key, such as `paths.data`. Any key of ours that depends on it counts as given too.
    """
    section = re.split(r"[./@]", key)[0]
    if section not in Config.model_fields:
        return True
    return key in _KEYS_THAT_KEEP_THE_RESULT or section in _KEYS_THAT_KEEP_THE_RESULT


def check_same_rows(recipe: Recipe, config: Config, data_fingerprint: str) -> None:
    """Refuse a repeat of a run whose rows have changed, and give the command that trains on them as they are now."""
    file = _repeated_config(config)
    if file is None or any(KEYS_THAT_CHANGE_THE_ROWS.fullmatch(key_of(argument)) for argument in config.arguments):
        return

    with reading_record(file.parent):
        record = migrated_record(yaml.safe_load(file.read_bytes()))
    if record.run.data_fingerprint == data_fingerprint:
        return
    command = command_line(recipe.command, *config.arguments, f"{SAME_ROWS_AS}=null")
    raise UserError(
        f"this would repeat the run of {file}, but its rows are no longer the same: the data or the tokenizer has "
        f"changed. To train on the rows as they are now:\n{command}"
    )


def command_to_continue(run: Run) -> str:
    """Return the command that continues this run from its last checkpoint."""
    arguments = [f"resume={run.folder}"]
    if run.plan.layout.uses_deepspeed or _needs_consent(run):
        arguments.append("allow_code=true")
    return command_line(run.recipe.command, *arguments)


def command_to_repeat(run: Run, *changes: str) -> str:
    """Return the command that starts a new run with this run's settings, and with the overrides in `changes`."""
    arguments = [str(run.folder / CONFIG), *changes]
    if _needs_consent(run):
        arguments.append("allow_code=true")
    return command_line(run.recipe.command, *arguments)


def _needs_consent(run: Run) -> bool:
    """Return whether a command that takes this run's config.yaml needs `allow_code=true`."""
    has_own_plugin = not all(is_built_in(run.config.plugins.get(name)) for name in run.plugins)
    return has_own_plugin or bool(risky_settings(run.config.model_dump()))


def _repeated_config(config: Config) -> Path | None:
    """Return the config.yaml of the run whose rows the command must have, if it repeats a run."""
    if SAME_ROWS_AS not in config.given and config.resume and config.fresh:
        return Path(config.resume, CONFIG)
    if config.same_rows_as is None:
        return None
    return Path(config.same_rows_as)


def _settings_for_this_machine(record: RunRecord, recipe: Recipe, origin: Path) -> dict[str, Any]:
    """Return a run's settings with their paths as they are now, and with the layout left to be planned again.

    `origin` is the run's folder or its config.yaml. A run of another recipe is refused.
    """
    run = record.run
    if run.recipe != recipe.name or bool(run.recipe_file) != bool(recipe.file):
        command = run.recipe_file or f"recipes.{run.recipe}"
        option = f"recipe={run.recipe_file or run.recipe}"
        raise UserError(f"{origin} is a run of {command}. Use that command, or {option} where a command takes one.")

    folder = origin if origin.is_dir() else origin.parent
    settings = with_current_paths(record, folder).settings()
    parallel = settings["parallel"]
    layout = provided(ParallelLayout).get(parallel["name"])
    if layout and not layout.spreads_model:  # so that the number of devices may change
        parallel["name"] = "auto"
    parallel.update(context="auto", replicas="auto")
    return settings


def _set_back_to_auto(settings: dict[str, Any], record: RunRecord) -> None:
    """Set what the rules chose back to `auto`. They choose the same again, unless the command changes a cause."""
    for key in keys_left_to_the_rules(record):
        settings["train"][key.removeprefix("train.")] = "auto"


def _without_given(settings: dict[str, Any], given: Collection[str], prefix: str = "") -> dict[str, Any]:
    """Return a copy of nested settings without those whose dotted keys the command has given."""
    kept = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key in given:
            continue
        if isinstance(value, dict):
            kept[name] = _without_given(value, given, f"{key}.")
        else:
            kept[name] = value
    return kept


def _merged(composed: Any, stored: Any) -> Any:
    """Merge two nested dictionaries. Where both have a value that is not a dictionary, the stored one wins."""
    if not (isinstance(composed, dict) and isinstance(stored, dict)):
        return stored
    return composed | {name: _merged(composed.get(name), value) for name, value in stored.items()}


def _risks(settings: dict[str, Any], plugins_of_command: dict[str, Any]) -> list[str]:
    """Describe what in a run's settings would run code or send data, apart from plugins that the command names too."""
    risks = []
    for name, entry in settings.get("plugins", {}).items():
        names_a_class = entry and "_target_" in entry
        if names_a_class and entry != plugins_of_command.get(name) and not is_built_in(entry):
            risks.append(f"the plugin {entry['_target_']}")
    return risks + risky_settings(settings)
