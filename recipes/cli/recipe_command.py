"""A recipe as a command: Hydra's flags, single runs, sweeps and exit codes."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from recipes.cli.run_file import expand_run_file
from recipes.cli.sweep import CloseSweep, Sweep, SweepJob
from recipes.config.compose import config_name, explaining_hydra_errors, to_config
from recipes.config.keys import key_problem
from recipes.config.overrides import normalise, with_own_presets
from recipes.config.presets import CONF, check_no_preset_is_shadowed
from recipes.core.config import Config
from recipes.core.errors import Interrupted, RunError, TunewrightError, UserError
from recipes.core.run import Recipe
from recipes.distributed.group import exit_as_rank
from recipes.distributed.launcher import find_launcher
from recipes.distributed.signals import STOP_SIGNALS
from recipes.run_folder.resume import with_resumed_settings
from recipes.run_folder.schema import Summary
from recipes.system.garbage import collect_seldom
from recipes.terminal.console import show_error, spell_out_unprintable

# Hydra's own flags.
_CONFIG_FLAGS = {"--config-name", "-cn", "--config-path", "-cp"}
_SWEEP_FLAGS = {"--multirun", "-m"}
_FLAGS_WITH_VALUE = {*_CONFIG_FLAGS, "--cfg", "-c", "--package", "-p", "--config-dir", "-cd", "--info", "-i"}
_FLAGS_WITHOUT_VALUE = {*_SWEEP_FLAGS, "--help", "-h", "--hydra-help", "--version", "--resolve", "--run", "-r", "-sc"}

_WAIT_FOR_FIRST_RANK_SECONDS = 10


class Execute(Protocol):
    """A function that carries out one run and returns its summary. `job` is given if the run is part of a sweep."""

    def __call__(self, config: Config, *, job: SweepJob | None = None) -> Summary: ...


def run_command(recipe: Recipe, execute: Execute, close_sweep: CloseSweep, argv: Sequence[str]) -> int:
    """Run a recipe's command line, as a single run or as a sweep, and return the exit code."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    spell_out_unprintable()
    collect_seldom()

    try:
        flags, overrides = _split_flags_from_overrides(recipe, argv)
        is_sweep = any(flag in _SWEEP_FLAGS for flag in flags) or "hydra.mode=MULTIRUN" in overrides
        has_own_config = any(flag.partition("=")[0] in _CONFIG_FLAGS for flag in flags)
        overrides = expand_run_file(recipe, overrides)
        overrides = normalise(recipe, overrides, sweep=is_sweep, names_data=has_own_config)

        if is_sweep:
            return _run_sweep(recipe, execute, close_sweep, overrides, flags)
        _run_once(recipe, execute, overrides, flags)
        return 0
    except KeyboardInterrupt:
        return _report_failure(Interrupted())
    except TunewrightError as error:
        return _report_failure(error)


def _run_once(recipe: Recipe, execute: Execute, overrides: list[str], flags: list[str]) -> None:
    """Carry out a single run under Hydra. In a rank of a launcher's process group, end the process afterwards."""

    def run(composed: DictConfig) -> Summary:
        return execute(_checked_config(recipe, composed))

    _run_under_hydra(recipe, overrides, flags, run)

    launcher = find_launcher()
    if launcher and launcher.has_group:
        exit_as_rank()


def _run_sweep(
    recipe: Recipe, execute: Execute, close_sweep: CloseSweep, overrides: list[str], flags: list[str]
) -> int:
    """Run a sweep's jobs under Hydra and return the exit code. Show the results even if the sweep is cut short."""
    if find_launcher():
        raise UserError("a sweep starts each job's ranks itself. Start it without a launcher, adding parallel=ddp.")

    with Sweep(recipe, overrides) as sweep:

        def run_job(composed: DictConfig) -> float:
            # The config is checked inside the job, so that a mistake in it fails only that job.
            return sweep.run_job(lambda job: execute(_checked_config(recipe, composed), job=job))

        try:
            _run_under_hydra(recipe, sweep.overrides, flags, run_job)
        except (RuntimeError, OSError) as error:  # a cluster's launcher raises these for a job that it lost
            sweep.conclude(close_sweep)
            raise RunError(f"the sweep's launcher failed: {error}") from error
        except KeyboardInterrupt:
            sweep.conclude(close_sweep)
            raise
        return sweep.conclude(close_sweep)


def _checked_config(recipe: Recipe, composed: DictConfig) -> Config:
    """Return the validated `Config` for the settings that Hydra composed for its current job."""
    hydra_config = HydraConfig.get()
    check_no_preset_is_shadowed(hydra_config.runtime.choices)
    return to_config(recipe, composed, hydra_config.overrides.task, with_resumed_settings)


def _report_failure(error: TunewrightError) -> int:
    """Print an error and return its exit code.

    Every rank finds the same mistake, so all but a machine's first rank wait before they print. The launcher ends the
    waiting ranks once the first has failed, and the user sees the message once.
    """
    local_rank = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))
    if local_rank > 0:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(_WAIT_FOR_FIRST_RANK_SECONDS)

    show_error(error)
    return error.exit_code


def _split_flags_from_overrides(recipe: Recipe, argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return Hydra's flags with their values, and the KEY=VALUE overrides. Unlike Hydra, accept them in any order.

    Raise `UserError` for any other argument that starts with a dash.
    """
    flags = []
    overrides = []
    previous = ""
    for argument in argv:
        name = argument.partition("=")[0]
        is_flag = name in _FLAGS_WITH_VALUE or name in _FLAGS_WITHOUT_VALUE
        is_value_of_flag = previous in _FLAGS_WITH_VALUE and "=" not in argument
        if is_flag or is_value_of_flag:
            flags.append(argument)
        elif argument.startswith("-"):
            key = name.lstrip("-").replace("-", "_")
            advice = key_problem(recipe, key) or f"Write {key}=VALUE."
            raise UserError(f"{name} is not a flag: settings are KEY=VALUE, without dashes.\n{advice}")
        else:
            overrides.append(argument)
        previous = argument
    return flags, overrides


def _run_under_hydra(
    recipe: Recipe, overrides: list[str], flags: list[str], task: Callable[[DictConfig], object]
) -> None:
    """Have `hydra.main` compose the recipe's config and call `task` with it, once for each job.

    A `TunewrightError` from the task is held back and raised after Hydra returns. Hydra would otherwise print all the
    overrides ahead of the message.
    """
    errors = []

    def task_holding_errors(composed: DictConfig) -> object:
        try:
            return task(composed)
        except TunewrightError as error:
            errors.append(error)
            return None

    with _as_command_line([*with_own_presets(overrides), *flags]), explaining_hydra_errors():
        decorate = hydra.main(config_path=str(CONF), config_name=config_name(recipe), version_base="1.3")
        main = decorate(task_holding_errors)
        main()
    if errors:
        raise errors[0]


@contextmanager
def _as_command_line(arguments: list[str]) -> Iterator[None]:
    """Put the arguments in `sys.argv` for the length of the block, since `hydra.main` reads them from there.

    Also set HYDRA_FULL_ERROR, without which `hydra.main` does not pass errors on to its caller.
    """
    original_argv = sys.argv
    sys.argv = [original_argv[0], *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    finally:
        sys.argv = original_argv
