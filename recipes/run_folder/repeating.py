"""A repeat of a run must have that run's rows. It is `resume=RUN fresh=true`, or the run's config.yaml as a file."""

from __future__ import annotations

from pathlib import Path

import yaml

from recipes.config.overrides import key_of
from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.run import Recipe
from recipes.run_folder.folder import CONFIG, reading_record
from recipes.terminal.console import command_line

SAME_ROWS_AS = "same_rows_as"
# A command that sets one of these asks for other rows, or for other tokens of them.
_CHANGE_THE_ROWS = ("dataset", "model", "adapter", "teacher", "plugins", "experiment", "train.packing")


def check_same_rows(recipe: Recipe, config: Config, data_fingerprint: str) -> None:
    """Refuse a repeat whose rows have changed, and give the command that trains on them as they are now."""
    keys = list(map(key_of, config.overrides))
    if config.same_rows_as and SAME_ROWS_AS in keys:  # a file's settings come before it, and the command's own after
        record, own = Path(config.same_rows_as), config.overrides[keys.index(SAME_ROWS_AS) + 1 :]
        start = [str(record)]
    elif config.resume and config.fresh and SAME_ROWS_AS not in keys:
        record, own, start = Path(config.resume, CONFIG), config.overrides, []
    else:
        return
    if any(key_of(override).startswith(_CHANGE_THE_ROWS) for override in own):
        return
    with reading_record(record.parent):
        if yaml.safe_load(record.read_bytes())["run"]["data_fingerprint"] == data_fingerprint:
            return
    command = command_line(
        recipe.command, *start, *(override.removeprefix("++") for override in own), f"{SAME_ROWS_AS}=null"
    )
    raise UserError(
        f"this would repeat the run of {record}, but its rows are no longer the same: the data or the tokenizer has "
        f"changed. To train on the rows as they are now:\n{command}"
    )
