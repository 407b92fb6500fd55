"""`fresh=true` with a named folder: the run there moves aside, and the runs that began from it find it again."""

from __future__ import annotations

import glob
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from recipes.core.errors import UserError
from recipes.core.run import BaseModel, Run

_OLD = ".old-"


def set_aside(folder: Path) -> Path:
    """Rename a run's folder to `NAME.old-1`, or the next number that is free, and return where it is now."""
    folder = folder.resolve()
    if Path.cwd().is_relative_to(folder):
        raise UserError(f"fresh=true would move {folder} aside, but that is the working folder. Start from another.")
    names = (folder.with_name(f"{folder.name}{_OLD}{number}") for number in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    try:
        folder.rename(aside)
    except OSError as error:
        raise UserError(f"cannot move the run in {folder} aside: {error.strerror}. Name another output_dir=.") from None
    return aside


def former_occupants(path: Path) -> Iterator[Path]:
    """Where what was once at this path may be now, if the run that it lay in has been set aside."""
    path = path.resolve()
    for folder in (path, *path.parents[:2]):  # a run, its model/ or export, or one of its checkpoints
        for aside in sorted(folder.parent.glob(f"{glob.escape(folder.name)}{_OLD}*")):
            yield aside / path.relative_to(folder)


def with_models_set_aside(aside: Path, run: Run) -> Run:
    """For a run that begins from, or learns from, the very run whose place it takes."""

    def moved(path: Path) -> Path:
        if path.is_absolute() and path.is_relative_to(run.folder.resolve()):
            return aside / path.relative_to(run.folder.resolve())
        return path

    def of_model(model: BaseModel) -> BaseModel:
        return replace(model, name=str(moved(Path(model.name))), adapter=model.adapter and moved(model.adapter))

    teacher = run.teacher and replace(run.teacher, model=of_model(run.teacher.model))
    return replace(run, model=of_model(run.model), teacher=teacher)
