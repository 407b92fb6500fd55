"""Reads the arguments that describe a run: Hydra's flags, a run file and overrides. Every such command shares this."""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

from hydra.core.override_parser.types import IntervalSweep, RangeSweep

from recipes.cli.completion import shell_completion
from recipes.cli.run_file import expand_run_file
from recipes.cli.sweep import swept_settings
from recipes.config.command import Command, read_command
from recipes.config.compose import JobReader, open_hydra_for, user_folders
from recipes.config.flags import split_flags
from recipes.config.overrides import key_of
from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.run import Recipe
from recipes.run_folder.resume import with_resumed_settings

_MOST_JOBS = 1000  # of a sweep that is planned, previewed or downloaded


@dataclass(frozen=True)
class Job:
    """A run that a command describes."""

    settings: dict[str, str]  # the swept keys with this job's values
    config: Callable[[], Config]  # which raises `UserError` if this job has a mistake


@contextmanager
def open_command(
    recipe: Recipe, arguments: Sequence[str], *, names_data: bool = False, clock: Callable[[], datetime] = datetime.now
) -> Iterator[tuple[Command, JobReader]]:
    """Set Hydra up for a command, and give the checked command with the reader of its jobs' configs.

    If a flag such as `--cfg` asks about the config, print the answer and exit instead.
    """
    flags, others = split_flags(recipe, arguments)
    if flags.parsed.shell_completion:
        shell_completion(others)
        sys.exit(0)

    overrides = expand_run_file(recipe, others, user_folders(flags, others))
    with open_hydra_for(recipe, flags, overrides, clock) as app:
        command = read_command(app, recipe, flags, overrides, names_data=names_data)
        if flags.asks_about_config:
            app.show(flags.parsed, command.for_hydra())
            sys.exit(0)
        yield command, JobReader.of(command, arguments, with_resumed_settings)


def jobs_of_sweep(command: Command, reader: JobReader) -> list[Job]:
    """Return the jobs of a sweep, without running any. Of an interval that a sweeper searches, take the two ends."""
    searches = command.compose().hydra.runtime.choices["hydra/sweeper"] != "basic"
    overrides = []
    for override in command.for_hydra():
        values = command.app.parse(override).value()
        name = override.partition("=")[0]
        if isinstance(values, IntervalSweep):
            overrides.append(f"{name}={values.start},{values.end}")
        elif isinstance(values, RangeSweep) and searches:
            overrides.append(f"{name}={values.start},{values.stop}")
        else:
            overrides.append(override)
    _check_size(command, overrides)

    jobs = []
    for number, chosen in enumerate(command.app.combinations(overrides)):
        config = functools.partial(reader.read_without_running, command, chosen, number)
        jobs.append(Job(swept_settings(chosen, command.fixed_keys), config))
    return jobs


def _check_size(command: Command, overrides: Sequence[str]) -> None:
    """Raise `UserError` if the overrides make more jobs than anyone would wait for, before the jobs are listed."""
    counts = {}
    for override in overrides:
        parsed = command.app.parse(override)
        counts[key_of(override)] = 1
        if parsed.is_sweep_override():
            counts[key_of(override)] = len(list(itertools.islice(parsed.sweep_iterator(), _MOST_JOBS + 1)))
    if math.prod(counts.values()) > _MOST_JOBS:
        raise UserError(f"this sweep has over {_MOST_JOBS:,} jobs. Sweep only the keys that matter to this command.")
