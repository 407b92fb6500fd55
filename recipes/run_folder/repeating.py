"""A repeat of a run must have that run's rows. It is `resume=RUN fresh=true`, or the run's config.yaml as a file."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from recipes.config.overrides import as_typed, key_of
from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.run import Recipe
from recipes.run_folder.folder import CONFIG, reading_record
from recipes.terminal.console import command_line

SAME_ROWS_AS = "same_rows_as"
# A command that sets one of these asks for other rows, or for other tokens of them.
_CHANGES_THE_ROWS = re.compile(
    r"(dataset|model|teacher|plugins|experiment|train\.packing).*|adapter(\.(name|target_modules|modules_to_save))?"
)


def check_same_rows(recipe: Recipe, config: Config, data_fingerprint: str) -> None:
    """Refuse a repeat whose rows have changed, and give the command that trains on them as they are now."""
    repeat = _repeat_in(config)
    if repeat is None:
        return
    record, typed = repeat
    if any(_CHANGES_THE_ROWS.fullmatch(key_of(argument)) for argument in typed):
        return
    with reading_record(record.parent):
        if yaml.safe_load(record.read_bytes())["run"]["data_fingerprint"] == data_fingerprint:
            return
    command = command_line(recipe.command, *typed, f"{SAME_ROWS_AS}=null")
    raise UserError(
        f"this would repeat the run of {record}, but its rows are no longer the same: the data or the tokenizer has "
        f"changed. To train on the rows as they are now:\n{command}"
    )


def _repeat_in(config: Config) -> tuple[Path, Sequence[str]] | None:
    """Return the config.yaml of the run that is repeated, and the arguments that the user typed.

    A file becomes overrides that end on `same_rows_as`, and the user's own follow those.
    """
    keys, typed = list(map(key_of, config.overrides)), list(map(as_typed, config.overrides))
    if SAME_ROWS_AS not in keys:
        if config.resume and config.fresh:
            return (Path(config.resume, CONFIG), typed)
        return None
    if config.same_rows_as is None:
        return None
    return Path(config.same_rows_as), [config.same_rows_as, *typed[keys.index(SAME_ROWS_AS) + 1 :]]
