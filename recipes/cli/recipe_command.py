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

from recipes.cli.run_file import with_run_file
from recipes.cli.sweep import CloseSweep, Sweep, SweepJob
from recipes.config.compose import config_name, explaining_hydra_errors, to_config
from recipes.config.keys import key_problem
from recipes.config.overrides import normalise, with_own_presets
from recipes.config.presets import CONF, check_not_doubled
from recipes.core.config import Config
from recipes.core.errors import Interrupted, RunError, TunewrightError, UserError
from recipes.core.run import Recipe
from recipes.distributed.group import exit_as_rank
from recipes.distributed.launcher import find_launcher
from recipes.distributed.signals import STOP_SIGNALS
from recipes.run_folder.resume import resumed
from recipes.run_folder.schema import Summary
from recipes.system.garbage import collect_seldom
from recipes.terminal.console import show_error, spell_out_unprintable

_CONFIG_FLAGS = {"--config-name", "-cn", "--config-path", "-cp"}
_FLAGS_WITH_VALUE = {*_CONFIG_FLAGS, "--cfg", "-c", "--package", "-p", "--config-dir", "-cd", "--info", "-i"}
_FLAGS = {"--help", "-h", "--hydra-help", "--version", "--resolve", "--run", "-r", "--multirun", "-m", "-sc"}
_WAIT_FOR_FIRST_RANK_SECONDS = 10


class Execute(Protocol):
    def __call__(self, config: Config, *, job: SweepJob | None = None) -> Summary: ...


def run_command(recipe: Recipe, execute: Execute, close_sweep: CloseSweep, argv: Sequence[str]) -> int:
    """Run the command and return its exit code."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    spell_out_unprintable()
    collect_seldom()
    try:
        flags, overrides = _split(recipe, argv)
        sweeps = bool({"-m", "--multirun"} & set(flags)) or "hydra.mode=MULTIRUN" in overrides
        own_config = any(flag.partition("=")[0] in _CONFIG_FLAGS for flag in flags)
        overrides = normalise(recipe, with_run_file(recipe, overrides), sweep=sweeps, names_data=own_config)

        def configured(composed: DictConfig) -> Config:
            check_not_doubled(HydraConfig.get().runtime.choices)
            return to_config(recipe, composed, HydraConfig.get().overrides.task, resumed)

        if not sweeps:
            _hydra_main(recipe, [*with_own_presets(overrides), *flags], lambda composed: execute(configured(composed)))
            if (launcher := find_launcher()) and launcher.has_group:
                exit_as_rank()
            return 0
        if find_launcher():
            raise UserError("a sweep starts each job's ranks itself. Start it without a launcher, adding parallel=ddp.")
        with Sweep(recipe, overrides) as sweep:
            try:
                _hydra_main(
                    recipe,
                    [*with_own_presets(sweep.overrides), *flags],
                    lambda composed: sweep.run_job(lambda job: execute(configured(composed), job=job)),
                )
            except (RuntimeError, OSError) as error:  # how a cluster's launcher tells of a job that it lost
                sweep.conclude(close_sweep)
                raise RunError(f"the sweep's launcher failed: {error}") from error
            except KeyboardInterrupt:
                sweep.conclude(close_sweep)
                raise
            return sweep.conclude(close_sweep)
    except KeyboardInterrupt:
        return _fail(Interrupted())
    except TunewrightError as error:
        return _fail(error)


def _fail(error: TunewrightError) -> int:
    if int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0))) > 0:
        # Every rank finds the same mistake. The launcher ends the others once the first has told of it.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(_WAIT_FOR_FIRST_RANK_SECONDS)
    show_error(error)
    return error.exit_code


def _split(recipe: Recipe, argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Hydra's flags, and the overrides. Unlike Hydra, this takes them in any order."""
    flags: list[str] = []
    overrides = []
    for previous, argument in zip(["", *argv], argv, strict=False):
        name = argument.partition("=")[0]
        if name in _FLAGS | _FLAGS_WITH_VALUE or (previous in _FLAGS_WITH_VALUE and name == argument):
            flags.append(argument)
        elif argument.startswith("-"):
            key = name.lstrip("-").replace("-", "_")
            problem = key_problem(recipe, key) or f"Write {key}=VALUE."
            raise UserError(f"{name} is not a flag: settings are KEY=VALUE, without dashes.\n{problem}")
        else:
            overrides.append(argument)
    return flags, overrides


def _hydra_main(recipe: Recipe, arguments: list[str], task: Callable[[DictConfig], object]) -> None:
    errors = []

    def quietly(composed: DictConfig) -> object:
        try:
            return task(composed)
        except TunewrightError as error:  # Hydra would print all the overrides ahead of it
            errors.append(error)
            return None

    with _as_command_line(arguments), explaining_hydra_errors():
        hydra.main(config_path=str(CONF), config_name=config_name(recipe), version_base="1.3")(quietly)()
    if errors:
        raise errors[0]


@contextmanager
def _as_command_line(arguments: list[str]) -> Iterator[None]:
    """`hydra.main` reads `sys.argv`, and hands errors on only under HYDRA_FULL_ERROR."""
    original = sys.argv
    sys.argv = [original[0], *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    finally:
        sys.argv = original
