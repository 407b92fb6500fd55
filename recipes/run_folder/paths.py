"""Finds the files and models that a run's record names, from another working folder or after the run has moved."""

from __future__ import annotations

import glob
import os
from pathlib import Path

from recipes.models.base_model import folder_digest
from recipes.run_folder.folder import MODEL
from recipes.run_folder.schema import RunRecord
from recipes.run_folder.set_aside import former_occupants

_LEVELS_UP = 4  # from a run to its project's folder, through a sweep's folder and runs/


def with_current_paths(record: RunRecord, run_folder: Path) -> RunRecord:
    """Return the record with paths that lead from the working folder to where the run's files and models are now.

    A relative path is looked for here, and then where the run was started, wherever that folder is now.
    """
    started_in = Path(record.run.started_in)

    def locate(path: str) -> str:
        found = _here_or_where_started(path, started_in)
        return _after_project_moved(found, started_in, run_folder)

    return following_runs_set_aside(record.with_paths(locate))


def following_runs_set_aside(record: RunRecord) -> RunRecord:
    """Return the record with the new names of any of its models that `fresh=true` has moved aside since."""
    return record.with_model_names(_name_of_weights)


def where_now(run_folder: Path, model_folder: Path) -> Path:
    """Return `model_folder`, or if that is gone, a folder near the run that it may have become when both were moved.

    The folder that shares the longest end of the old path is taken. The caller must check its weights.
    """
    if model_folder.exists():
        return model_folder

    run_folder = run_folder.resolve()
    parts = model_folder.relative_to(model_folder.anchor).parts
    fewest_parts = 2 if model_folder.name == MODEL else 1  # every run has a model/
    for start in range(len(parts) - fewest_parts + 1):
        for parent in run_folder.parents[:_LEVELS_UP]:
            candidate = Path(parent, *parts[start:])
            if candidate.is_dir() and run_folder not in (candidate, candidate.parent):
                return candidate
    return model_folder


def _name_of_weights(name: str, digest: str) -> str:
    """Return a model's name, or if other weights have taken its place, the set-aside folder that has its weights."""
    moved_aside = list(former_occupants(Path(name)))
    if not moved_aside or _has_weights(Path(name), digest):
        return name
    for folder in moved_aside:
        if _has_weights(folder, digest):
            return str(folder)
    return name


def _has_weights(folder: Path, digest: str) -> bool:
    """Return whether a folder, or its model/, has these weights. Of a digest `BASE+ADAPTER`, the adapter's counts."""
    wanted = digest.rpartition("+")[2]
    return any(weights.is_dir() and folder_digest(weights) == wanted for weights in (folder, folder / MODEL))


def _here_or_where_started(path: str, started_in: Path) -> str:
    """Return a relative path as it is if it leads anywhere from here, and otherwise from where the run was started.

    As in a command, a file of that name counts before the path is taken as a pattern.
    """
    if Path(path).is_absolute() or started_in == Path.cwd():
        return path

    parts = Path(path).parts
    is_here = _is_file_or_folder(path)
    is_everywhere = set(parts) <= {".."}  # `.` and `..` exist from any folder
    if _is_file_or_folder(started_in / path) and (is_everywhere or not is_here):
        if ".." in parts:
            return os.path.realpath(started_in / path)
        return str(started_in / path)

    if is_here or _matches_any(path):
        return path
    pattern = str(Path(glob.escape(str(started_in)), path))
    return pattern if _matches_any(pattern) else path


def _after_project_moved(path: str, started_in: Path, run_folder: Path) -> str:
    """Look for a lost path in the folders above the run, if the folder that the run was started in is gone."""
    if started_in.exists() or _leads_anywhere(path):
        return path
    old_path = started_in / path
    if not old_path.is_relative_to(started_in):
        return path

    for parent in run_folder.resolve().parents[:_LEVELS_UP]:
        candidate = str(parent / old_path.relative_to(started_in))
        if _leads_anywhere(candidate):
            return candidate
    return path


def _leads_anywhere(path: str) -> bool:
    """Return whether a path exists, or is a pattern that matches something."""
    return _is_file_or_folder(path) or _matches_any(path)


def _is_file_or_folder(path: str | Path) -> bool:
    """Return whether a path exists. `Path.exists` would fail on a name that is too long, or in a closed folder."""
    return os.path.exists(path)  # noqa: PTH110


def _matches_any(pattern: str) -> bool:
    return any(glob.iglob(pattern, recursive=True))  # noqa: PTH207 (Path.glob takes no root)
