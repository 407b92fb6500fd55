"""Makes sure that each `hydra.*` setting either takes effect or is spoken of."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, ListConfig

from recipes.config.command import Command
from recipes.config.overrides import key_of, value_of
from recipes.config.user_keys import keys_that_follow
from recipes.core.errors import Problems
from recipes.system.secrets import hide_in_typed_text, is_secret_name

# The settings that only a sweep uses. A user sets each one, or one inside it, or chooses an option for it.
_FOR_SWEEPS = ("hydra.sweep", "hydra.sweeper", "hydra.launcher")
_TEMPLATES_OBJECTIVE = "optimized_metric"  # the popular Hydra templates' name for `objective`


def check_hydra_settings(command: Command, config: DictConfig) -> list[str]:
    """Raise `UserError` for Hydra's settings that the command cannot honour. Return a warning for each unused one."""
    hydra = config.hydra
    problems = Problems()
    if hydra.job.chdir:
        problems.add(
            [
                "hydra.job.chdir=true would lose the data, the plugins and the earlier runs that are named from the "
                "current folder. Set it to false. ${hydra:runtime.output_dir} is the job's folder without it."
            ]
        )
    if not isinstance(hydra.verbose, bool | str | ListConfig):
        problems.add([f"hydra.verbose={hydra.verbose}: expected true, false, or the names of loggers."])
    if command.is_sweep or hydra.output_subdir:
        problems.add(_secrets_in_overrides(command, config))
    if not command.is_sweep:
        problems.add(_typed_for_a_sweep(command))
    problems.raise_if_any()

    if command.is_sweep:
        return list(_unused_by_sweep(command))
    return list(_unused_by_one_run(command, hydra))


def overrides_for_verbose(hydra: Any) -> list[str]:
    """Return the override that gives `hydra.verbose` a place to log to, if it is set and logging is off."""
    if hydra.verbose and hydra.runtime.choices["hydra/job_logging"] == "none":
        return ["hydra/job_logging=stdout"]
    return []


def _secrets_in_overrides(command: Command, config: DictConfig) -> Iterator[str]:
    """Yield a problem for each override that holds a secret itself, since Hydra writes the overrides to a file."""
    for override in command.overrides:
        key = key_of(override)
        typed = f"{key}={value_of(override)}"
        fills_secret = "${" not in override and any(map(is_secret_name, keys_that_follow(config, [key])))
        if fills_secret or hide_in_typed_text(typed) != typed:
            yield (
                f"{key} holds a secret, and Hydra writes this command's overrides to a file. Give the secret as "
                f"'{key}=${{oc.env:NAME}}', or leave it out."
            )


def _typed_for_a_sweep(command: Command) -> Iterator[str]:
    """Yield a problem for each typed setting of a sweep's, in a command that is none."""
    for override in command.overrides:
        key = key_of(override)
        section = ".".join(re.split(r"[./]", key)[:2])  # `hydra.launcher`, also for the group `hydra/launcher`
        if section in _FOR_SWEEPS and value_of(override) != "basic":
            yield f"{key} is used only by a sweep. Add -m, which also works for one job."


def _unused_by_one_run(command: Command, hydra: Any) -> Iterator[str]:
    """Yield a warning for each setting of a sweep's that the user's files have, in a command that is none."""
    launcher = hydra.runtime.choices["hydra/launcher"]
    if launcher != "basic":
        yield f"this run starts here and not through {launcher}, since only a sweep uses hydra.launcher. Add -m for it."
    if command.sets("hydra.sweeper") or hydra.runtime.choices["hydra/sweeper"] != "basic":
        yield "this is one run, so hydra.sweeper is not used. Add -m for a sweep."
    if command.sets("hydra.sweep.dir") and not command.sets("hydra.run.dir"):
        yield "this is one run, so hydra.sweep.dir is not used. output_dir or hydra.run.dir names its folder."


def _unused_by_sweep(command: Command) -> Iterator[str]:
    """Yield a warning for each setting that plays no part in this sweep."""
    has_both_folders = command.sets("hydra.sweep.dir") and "hydra.run.dir" not in command.typed_keys
    if command.sets("hydra.run.dir") and not has_both_folders:
        yield "this is a sweep, so hydra.run.dir is not used. output_dir or hydra.sweep.dir names its folder."

    if _TEMPLATES_OBJECTIVE in command.files.set_by_user and not command.sets("objective"):
        yield f"{_TEMPLATES_OBJECTIVE} does not choose what this sweep seeks. Name the figure as `objective:` for that."

    of_swept_options = [file for file in command.files.of_user if file not in command.files.shared.files]
    for file in of_swept_options:
        for key in (*_FOR_SWEEPS, "hydra.mode", "hydra.run"):
            if key in file.settings:
                yield f"{key} in {file.name}.yaml is not used: Hydra sets a sweep up before it takes swept options."
