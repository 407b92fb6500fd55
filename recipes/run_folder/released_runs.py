"""Finds the run that an earlier release began with the command that is given now."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.run_folder.folder import failed_at_once, is_run_folder, read_record, reading_record
from recipes.run_folder.migrate import has_earlier_defaults


def is_released_run(folder: Path, config: Config) -> bool:
    """Whether the folder holds a run of this config's recipe, on its data, that began under earlier defaults."""
    if config.fresh or not is_run_folder(folder) or failed_at_once(folder):
        return False
    with suppress(OSError, UserError), reading_record(folder):
        record = read_record(folder)
        is_same_recipe = record["run"]["recipe"] == config.recipe
        is_same_data = bool(config.output_dir) or _name_of(record["dataset"]["path"]) == _name_of(config.dataset.path)
        return has_earlier_defaults(record) and is_same_recipe and is_same_data
    return False


def _name_of(data: str | None) -> str:
    """What a default folder's name has of its data's path."""
    return Path(data or "").resolve().stem
