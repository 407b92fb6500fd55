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
    """Yield the places where what was once at this path may be now, if the run that it lay in has been set aside."""
    path = path.resolve()
    for folder in (path, *path.parents[:2]):  # the path may be a run, its model/ or export, or one of its checkpoints
        for aside in sorted(folder.parent.glob(f"{glob.escape(folder.name)}{_OLD}*")):
            yield aside / path.relative_to(folder)


def with_models_set_aside(aside: Path, run: Run) -> Run:
    """Return the run with the new paths of any of its models that lay in its own folder, which has moved to `aside`.

    That happens when a run begins from, or learns from, the very run whose place it takes.
    """
    folder = run.folder.resolve()

    def new_path(path: Path) -> Path:
        if path.is_absolute() and path.is_relative_to(folder):
            return aside / path.relative_to(folder)
        return path

    def with_new_paths(model: BaseModel) -> BaseModel:
        model = replace(model, name=str(new_path(Path(model.name))))
        if model.adapter:
            model = replace(model, adapter=new_path(model.adapter))
        return model

    components = tuple(component.with_models(with_new_paths) for component in run.components)
    return replace(run, model=with_new_paths(run.model), components=components)
