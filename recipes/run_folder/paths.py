"""Finds what a run's record names, from another working folder or after the run has moved."""

from __future__ import annotations

import glob
import os
from pathlib import Path
from typing import Any

from recipes.config.rewards import file_in
from recipes.run_folder.folder import MODEL

_PATHS = {"model": ("name", "chat_template"), "dataset": ("path", "eval_path")}


def find_paths(record: dict[str, Any], started_in: Path) -> None:
    """A relative path is looked for here, and then where the run was started."""
    for section, keys in _PATHS.items():
        record[section] |= {key: _found(record[section][key], started_in) for key in keys}
    if "teacher" in record:
        record["teacher"]["name"] = _found(record["teacher"]["name"], started_in)
    for index, reward in enumerate(record.get("rewards", ())):
        if file := file_in(reward):
            record["rewards"][index] = _found(file, started_in) + reward.removeprefix(file)
    record["dataset"]["mix"] = [
        entry | {"path": _found(entry["path"], started_in)} if isinstance(entry, dict) else _found(entry, started_in)
        for entry in record["dataset"]["mix"]
    ]


def where_now(run: Path, began_from: Path) -> Path:
    """Where it was, unless it is gone from there and lies beside the run, as when both were moved together."""
    beside = Path(run.resolve().parent, *began_from.parts[-2 if began_from.name == MODEL else -1 :])
    return beside if not began_from.exists() and beside.is_dir() and beside != run.resolve() else began_from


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
