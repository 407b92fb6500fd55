"""Settles the one folder of a run or a sweep, which both `output_dir` and Hydra's own keys can name."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from recipes.config.command import Command
from recipes.config.compose import set_current_job
from recipes.config.overrides import is_sweep, key_of, quote_literally
from recipes.config.user_keys import references
from recipes.core.config import expand_home
from recipes.core.errors import UserError
from recipes.run_folder.folder import is_run_folder
from recipes.run_folder.identity import RUNS, digest_of, folder_name

_RUN_DIR = "hydra.run.dir"
_SWEEP_DIR = "hydra.sweep.dir"
# These keys label or rank a sweep's jobs. With other values it is still the same sweep.
_NO_PART_OF_A_SWEEPS_NAME = ("tags", "notes", "objective")


@dataclass(frozen=True)
class RunFolders:
    """Where Hydra keeps a single run's logs, and the run's folder if that takes the place of `output_dir`."""

    of_hydra: Path
    of_run: Path | None

    def overrides(self) -> list[str]:
        """Return the overrides that send Hydra to its folder. What Hydra wrote for a run that is there stays."""
        overrides = [f"{_RUN_DIR}={quote_literally(str(self.of_hydra))}"]
        if is_run_folder(self.of_hydra):
            overrides.append("hydra.output_subdir=null")
        return overrides


def run_folders(command: Command, config: DictConfig) -> RunFolders | None:
    """Return the folders of a single run, or None unless the user has set `hydra.run.dir`.

    That key names the run's folder, unless `output_dir` lies inside it. Where the two differ otherwise, the one on the
    command line stands for both. A run that is resumed has its own folder.
    """
    of_hydra = _path(config.hydra.run.dir)
    if of_hydra == Path():
        return None
    set_current_job(config, _RUN_DIR)
    key = "resume" if config.resume and not config.fresh else "output_dir"
    if config[key] is None:
        return RunFolders(of_hydra, of_run=of_hydra)

    named = _path(config[key])
    if named.resolve().is_relative_to(of_hydra.resolve()):
        return RunFolders(of_hydra, of_run=None)
    typed = command.typed_keys & {key, _RUN_DIR}
    if typed == {key}:
        return RunFolders(named, of_run=None)
    if typed == {_RUN_DIR} and key == "output_dir":
        return RunFolders(of_hydra, of_run=of_hydra)
    raise UserError(f"{key}={named} and {_RUN_DIR}={of_hydra} both name the run's folder. Leave one of them out.")


def sweep_folder(command: Command, config: DictConfig) -> Path:
    """Return a sweep's folder: the one on the command line, or else one that a file names, or else one in runs/."""
    default = _default_sweep_folder(command)
    typed = [key for key in (_SWEEP_DIR, "output_dir") if key in command.typed_keys]
    in_files = [key for key in (_SWEEP_DIR, "output_dir") if key in command.files.set_by_user]
    if typed:
        key = typed[0]
    elif in_files:
        key = in_files[0]
    else:
        key = "output_dir"  # which an experiment of ours may set
    _check_same_for_all_jobs(command, key)

    if not command.sets(_SWEEP_DIR):
        config.hydra.sweep.dir = str(default)  # for an `output_dir` that refers to Hydra's folder
    set_current_job(config, _SWEEP_DIR)
    named = {_SWEEP_DIR: config.hydra.sweep.dir, "output_dir": config.output_dir}
    if named[key] is None:
        return default

    if len({_path(named[key]).resolve() for key in typed}) > 1:
        raise UserError(f"output_dir and {_SWEEP_DIR} both name the sweep's folder. Leave one of them out.")
    return _path(named[key])


@contextmanager
def folder_for_hydra(folder: Path) -> Iterator[None]:
    """Make a folder, as Hydra will before a job is checked. Afterwards delete what was made, if it is still empty."""
    new_folders = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}. Name another output_dir=.") from None
    try:
        yield
    finally:
        for path in new_folders:
            with suppress(OSError):
                path.rmdir()


def _check_same_for_all_jobs(command: Command, key: str) -> None:
    """Raise `UserError` if the key that names a sweep's folder is swept, or refers to a key that is."""
    swept = command.swept_keys
    if key in swept:
        raise UserError(f"{key} is the folder of the whole sweep, so it takes one value.")

    typed = {key_of(override): override for override in command.overrides}
    for reference in references({key: typed.get(key, "")}):
        if reference in swept or reference.partition(".")[0] in swept:
            raise UserError(
                f"{key} is the folder of the whole sweep, so it cannot depend on {reference}, which is swept. "
                "hydra.sweep.subdir names each job's folder inside it."
            )


def _default_sweep_folder(command: Command) -> Path:
    """Return a folder in runs/ for a sweep, named after the recipe and a digest of the overrides.

    The swept values are left out of the digest, so a sweep that is widened finds the jobs that it has finished.
    """
    identity = []
    if command.flags.config_name:
        identity.append(command.flags.config_name)
    for override in command.overrides:
        if is_sweep(override):
            identity.append(key_of(override))
        elif key_of(override) not in _NO_PART_OF_A_SWEEPS_NAME:
            identity.append(override)
    return RUNS / folder_name(command.recipe.name, "sweep", digest=digest_of(sorted(identity)))


def _path(value: object) -> Path:
    return Path(expand_home(str(value)))
