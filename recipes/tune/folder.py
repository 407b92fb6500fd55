"""A search's folder: its name, its lock, and its tune.json."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recipes.core.errors import UserError
from recipes.core.run import Run
from recipes.report.search import SEARCH_RECORD, SearchRecord, read_search
from recipes.run_folder.durable import explaining_disk_trouble, write_whole
from recipes.run_folder.folder import SWEEP_SETTINGS, short_name, to_json
from recipes.run_folder.identity import RUNS, folder_name
from recipes.run_folder.lock import locked_folder
from recipes.run_folder.schema import FORMAT_VERSION
from recipes.run_folder.set_aside import set_aside
from recipes.terminal.console import say

_LOCK = ".tune.lock"


class SearchFolder:
    """The folder that a search has locked, with what tune.json says."""

    def __init__(self, path: Path, record: SearchRecord) -> None:
        self.path = path
        self.record = record

    @property
    def fingerprint(self) -> str:
        return self.record.fingerprint

    def update(self, **fields: Any) -> None:
        """Change these fields of the record, and write tune.json."""
        self.record = self.record.model_copy(update=fields)
        self.write(SEARCH_RECORD, self.record.model_dump(mode="json"))

    def write(self, name: str, content: dict[str, Any]) -> None:
        with explaining_disk_trouble(self.path):
            write_whole(self.path / name, to_json({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n")


def default_folder(run: Run, fingerprint: str) -> Path:
    """Return the folder in runs/ for a search whose command names none."""
    return RUNS / folder_name(run.recipe.name, "tune", short_name(run.model.name), run.data.name, digest=fingerprint)


@contextmanager
def claim_search_folder(path: Path, record: SearchRecord, *, fresh: bool) -> Iterator[SearchFolder]:
    """Lock a folder that is free or holds this same search, and refuse any other. `fresh` moves a search aside."""
    if (path / SEARCH_RECORD).is_file():
        if fresh:
            with locked_folder(path, _LOCK, "searching"):
                say(f"The search that was in {path} is now in {set_aside(path)}.")
        else:
            _check_same_search(path, record)
    elif path.exists() and not _is_free(path):
        raise UserError(f"{path} exists and is not a search's folder. Name another output_dir=.")

    with locked_folder(path, _LOCK, "searching"):
        folder = SearchFolder(path, record)
        folder.update()
        folder.write(SWEEP_SETTINGS, {"objective": record.objective})
        yield folder


def _check_same_search(path: Path, record: SearchRecord) -> None:
    """Refuse a folder whose trials were trained on other rows, or with other settings than the searched ones.

    A damaged tune.json is written anew, since each trial's folder is named after the search that it belongs to.
    """
    stored = read_search(path, damage=[])
    if stored and stored.fingerprint != record.fingerprint:
        raise UserError(
            f"{path} holds a search with other data or settings. "
            "Name another output_dir=, or add fresh=true to move that search aside."
        )


def _is_free(path: Path) -> bool:
    """Return whether a folder is empty, but for the hidden files that a search leaves if it is killed as it starts."""
    return path.is_dir() and all(entry.name.startswith(".tune.") for entry in path.iterdir())
