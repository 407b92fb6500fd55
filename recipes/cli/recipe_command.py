"""A recipe as a command: single runs and sweeps under Hydra, and exit codes."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Protocol

from omegaconf import DictConfig

from recipes.cli.arguments import open_command
from recipes.cli.hydra_folders import folder_for_hydra, run_folders, sweep_folder
from recipes.cli.hydra_settings import check_hydra_settings, overrides_for_verbose
from recipes.cli.sweep import CloseSweep, NothingToSeek, Sweep, SweepJob
from recipes.cli.sweeper import set_up_sweeper
from recipes.config.command import Command
from recipes.config.compose import JobReader
from recipes.core.config import Config
from recipes.core.errors import Interrupted, RunError, TunewrightError, UserError
from recipes.core.run import Recipe
from recipes.distributed.group import exit_as_rank, time_of_first_rank
from recipes.distributed.launcher import find_launcher, leave_launcher
from recipes.distributed.signals import STOP_SIGNALS
from recipes.run_folder.schema import Summary
from recipes.system.garbage import collect_seldom
from recipes.terminal.console import current_folder_hides_our_packages, show_error, spell_out_unprintable, warn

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
        with open_command(recipe, argv, clock=time_of_first_rank) as (command, reader):
            if command.is_sweep:
                return _run_sweep(command, reader, execute, close_sweep)
            run_once(command, reader, execute)
    except KeyboardInterrupt:
        return _report_failure(Interrupted())
    except TunewrightError as error:
        return _report_failure(error)

    launcher = find_launcher()
    if launcher and launcher.has_group:
        exit_as_rank()
    return 0


def run_once(command: Command, reader: JobReader, execute: Execute) -> Summary:
    """Carry out a single run under Hydra, and return its summary."""
    folders = None
    if command.files.of_user or any(key.startswith("hydra") for key in command.typed_keys):
        config = command.compose()
        command = _with_checked_hydra_settings(command, config)
        folders = run_folders(command, config)
    # An error is held back until Hydra has returned. Hydra would print all the overrides ahead of it, secrets too.
    results: list[Summary | Exception] = []

    def run(composed: DictConfig) -> None:
        try:
            config = reader.read(composed)
            if folders and folders.of_run:
                config = config.with_values({"output_dir": str(folders.of_run)})
            results.append(execute(config))
        except Exception as error:
            results.append(error)

    with ExitStack() as stack:
        if folders:
            command = command.with_overrides(folders.overrides())
            stack.enter_context(folder_for_hydra(folders.of_hydra))
        command.app.run(run, command.for_hydra())
    if isinstance(results[0], Exception):
        raise results[0]
    return results[0]


def _run_sweep(command: Command, reader: JobReader, execute: Execute, close_sweep: CloseSweep) -> int:
    """Run a sweep's jobs under Hydra and return the exit code. Show the results even if the sweep is cut short."""
    launcher = find_launcher()
    if launcher:  # each job needs new ranks, so the first rank starts them, and the launcher's others are not needed
        asked = leave_launcher(launcher)
        if launcher.rank != 0:
            return 0
        unset = [key for key in asked if not command.sets(key) and key not in command.swept_keys]
        command = command.with_overrides([f"{key}={asked[key]}" for key in unset])

    if current_folder_hides_our_packages():  # submitit starts each job by `python -m`, which would look there first
        os.environ["PYTHONSAFEPATH"] = "1"

    config = command.compose()
    sweeper = set_up_sweeper(command, config)
    folder = sweep_folder(command, config)
    command = _with_checked_hydra_settings(command, config)

    with Sweep(command, folder, sweeper) as sweep:

        def run_job(composed: DictConfig) -> float:
            # The config is checked inside the job, so that a mistake in it fails only that job.
            return sweep.run_job(lambda job: execute(reader.read(composed), job=job))

        try:
            command.app.multirun(run_job, command.with_overrides(sweep.overrides).for_hydra())
        except NothingToSeek as reason:
            sweep.conclude(close_sweep)
            raise UserError(str(reason)) from None
        except BaseException as error:
            exit_code = sweep.conclude(close_sweep)
            if exit_code and sweeper.ends_for_failed_jobs(error):
                return exit_code
            if isinstance(error, RuntimeError | OSError):  # a cluster's launcher raises these for a job that it lost
                raise RunError(f"the sweep's launcher failed: {error}") from error
            raise
        return sweep.conclude(close_sweep)


def _with_checked_hydra_settings(command: Command, config: DictConfig) -> Command:
    """Refuse or warn of Hydra's settings that would have no effect, and return the command with what the rest need."""
    launcher = find_launcher()
    for warning in check_hydra_settings(command, config):
        if launcher is None or launcher.rank == 0:
            warn(warning)
    return command.with_overrides(overrides_for_verbose(config.hydra))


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
