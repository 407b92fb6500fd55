"""Finds what a run's record names, from another working folder or after the run has moved."""

from __future__ import annotations

import glob
import os
from pathlib import Path
from typing import Any

from recipes.config.rewards import file_in
from recipes.models.base_model import folder_digest
from recipes.run_folder.folder import MODEL
from recipes.run_folder.set_aside import former_occupants

_PATHS = {"model": ("name", "chat_template"), "dataset": ("path", "eval_path", "image_root")}
_LEVELS_UP = 4  # from a run to its project's folder, through a sweep's and runs/


def find_paths(record: dict[str, Any], run: Path) -> None:
    """A relative path is looked for here, and then where the run was started, wherever that folder is now."""
    started_in = Path(record["run"]["started_in"])

    def found(path: Any) -> Any:
        return _after_a_move(_found(path, started_in), started_in, run)

    for section, keys in _PATHS.items():
        record[section] |= {key: found(record[section][key]) for key in keys if key in record[section]}
    if "teacher" in record:
        record["teacher"]["name"] = found(record["teacher"]["name"])
    for index, reward in enumerate(record.get("rewards", ())):
        file = file_in(reward)
        if file:
            record["rewards"][index] = found(file) + reward.removeprefix(file)
    record["dataset"]["mix"] = [
        entry | {"path": found(entry["path"])} if isinstance(entry, dict) else found(entry)
        for entry in record["dataset"]["mix"]
    ]
    follow_runs_set_aside(record)


def follow_runs_set_aside(record: dict[str, Any]) -> None:
    """Name the weights that the run began from, or learnt from, where `fresh=true` has moved them since."""
    run = record["run"]
    if "teacher" in record:
        teacher = record["teacher"]
        teacher["name"] = _with_weights(teacher["name"], run["result"]["teacher"][0])
    record["model"]["name"] = _with_weights(record["model"]["name"], run["result"]["model"])
    run["base_model"] = _with_weights(run["base_model"], run["base_digest"])


def _with_weights(name: str, digest: str) -> str:
    """The name itself, unless other weights have taken its place. `digest` is a model's, with that of any adapter."""

    def has_them(folder: Path) -> bool:
        return any(one.is_dir() and folder_digest(one) == digest.rpartition("+")[2] for one in (folder, folder / MODEL))

    former = list(former_occupants(Path(name)))
    if not former or has_them(Path(name)):
        return name
    return str(next(filter(has_them, former), name))


def where_now(run: Path, began_from: Path) -> Path:
    """Where a model's folder was, unless it is gone from there and lies near the run, as after both have moved.

    The folder that shares the most of the old path's end is taken. Its weights are for the caller to check.
    """
    if began_from.exists():
        return began_from
    parts, run = began_from.relative_to(began_from.anchor).parts, run.resolve()
    fewest = 2 if began_from.name == MODEL else 1
    ends = (parts[start:] for start in range(len(parts) - fewest + 1))
    near = (Path(above, *end) for end in ends for above in run.parents[:_LEVELS_UP])
    return next((folder for folder in near if folder.is_dir() and run not in (folder, folder.parent)), began_from)


def _after_a_move(path: Any, started_in: Path, run: Path) -> Any:
    """Where the folder that the run was started in has been renamed, look for the path in those above the run."""
    if not isinstance(path, str) or started_in.exists() or _exists(path):
        return path
    if not (old := started_in / path).is_relative_to(started_in):
        return path
    moved = (str(above / old.relative_to(started_in)) for above in run.resolve().parents[:_LEVELS_UP])
    return next(filter(_exists, moved), path)


def _exists(path: str) -> bool:
    return os.path.exists(path) or _matches(path)  # noqa: PTH110 (Path.exists fails on a name that is too long)


def _found(path: Any, started_in: Path) -> Any:
    """As in a command, a name counts before a pattern."""
    if not isinstance(path, str) or Path(path).is_absolute() or started_in == Path.cwd():
        return path
    # Unlike Path.exists, this takes a name that is too long or a folder that is closed to us.
    is_here, is_there = map(os.path.exists, (path, str(started_in / path)))
    if is_there and (not is_here or set(Path(path).parts) <= {".."}):  # `.` and `..` are everywhere
        return os.path.realpath(started_in / path) if ".." in Path(path).parts else str(started_in / path)
    pattern = str(Path(glob.escape(str(started_in)), path))
    return pattern if not (is_here or _matches(path)) and _matches(pattern) else path


def _matches(pattern: str) -> bool:
    return any(glob.iglob(pattern, recursive=True))  # noqa: PTH207 (Path.glob takes no root)
