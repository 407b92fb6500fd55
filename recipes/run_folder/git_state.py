"""Asks git for the commit of the working folder, and whether the folder has changed since. It never fails a run."""

from __future__ import annotations

import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from recipes.run_folder.folder import LOCK, SWEEP_FAILURES, SWEEP_RECORD, SWEEP_SETTINGS, is_run_folder

_PATIENCE_SECONDS = 2.0  # for all calls of git together
# An untracked file is a change only if it is code or config. Data has a digest of its own in a run's record.
_SOURCE_PATTERNS = ("*.py", "*.yaml", "*.yml", "*.toml", "*.jinja", "*.j2", "*.sh")
# A folder with one of these files was written by a program: a run that is starting, a sweep, an export, or venv.
_FILES_OF_OUTPUT = (LOCK, SWEEP_RECORD, SWEEP_SETTINGS, SWEEP_FAILURES, "tokenizer_config.json", "pyvenv.cfg")
_FOLDERS_OF_OUTPUT = (".hydra", ".ipynb_checkpoints", "wandb", "mlruns")


@dataclass(frozen=True)
class GitState:
    """The commit that is checked out, and whether there are changes to it. Each is None if git could not tell."""

    commit: str | None = None
    uncommitted_changes: bool | None = None


def read_git_state() -> GitState:
    """Return the state of the repository that holds the working folder, as far as git tells it within two seconds."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    commit = None
    uncommitted_changes = None
    with suppress(OSError, subprocess.SubprocessError):  # no git, no repository, no commit yet, or no answer in time
        commit = _git(Path(), deadline, "rev-parse", "--verify", "HEAD").strip()
        root = Path(_git(Path(), deadline, "rev-parse", "--show-toplevel").removesuffix("\n"))
        uncommitted_changes = _has_changes(root, deadline)
    return GitState(commit, uncommitted_changes)


def _has_changes(root: Path, deadline: float) -> bool:
    """Return whether a tracked file differs from the commit, or a source file is untracked. Output does not count."""
    status = _git(root, deadline, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=no")
    changed = [entry[len("XY ") :] for entry in status.split("\0") if entry]
    if not all(_is_output(root / name) for name in changed):
        return True

    untracked = _git(root, deadline, "ls-files", "-z", "--others", "--exclude-standard", "--", *_SOURCE_PATTERNS)
    return not all(_is_output(root / name) for name in untracked.split("\0") if name)


def _is_output(file: Path) -> bool:
    """Return whether a file lies in a folder that a program wrote, such as a run's, a sweep's or a tracker's."""
    working_folder = Path.cwd()
    for folder in file.parents:
        if working_folder.is_relative_to(folder):  # the project itself may have a config.yaml and logs/
            return False
        if folder.name in _FOLDERS_OF_OUTPUT:
            return True
        if is_run_folder(folder) or any((folder / name).is_file() for name in _FILES_OF_OUTPUT):
            return True
    return False


def _git(folder: Path, deadline: float, *arguments: str) -> str:
    """Run git in a folder and return its output. It takes no lock there, so it is in no other git command's way."""
    done = subprocess.run(
        ["git", "--no-optional-locks", *arguments],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=max(deadline - time.monotonic(), 0),
        check=True,
    )
    return os.fsdecode(done.stdout)
