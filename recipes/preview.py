"""Show what the model will see, and which tokens it will be trained on.

Usage: python -m recipes.preview [recipe=sft|dpo|FILE.py] [show=3] [json=true] [the run's overrides]

It prepares the data as the run will, and the run then finds it in the cache. It loads no weights and needs no GPU.
"""

from __future__ import annotations

import dataclasses
import os
import sys
from pathlib import Path
from typing import Any

from recipes import preflight
from recipes.cli.preview_view import decoder, show_preview
from recipes.cli.tool import run_tool
from recipes.config.compose import compose
from recipes.config.recipes import DEFAULT_RECIPE, find_recipe
from recipes.core.errors import UserError
from recipes.run_folder.resume import resumed
from recipes.terminal.console import STDERR, diverted
from recipes.terminal.progress import busy


def preview(options: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    recipe = find_recipe(options["recipe"])
    start, plugins = preflight.check_without_devices(recipe, compose(recipe, overrides, resumed=resumed))
    if missing := preflight.unmet_needs(start.config):
        raise UserError(*missing)
    with (
        busy("preparing the data"),
        diverted(Path(os.devnull), STDERR),
        preflight.naming_download(recipe, start.config),
    ):
        data = preflight.prepare_rows(recipe, start, start.resolve(), plugins)
    rows = [data.in_file_order[index] for index in range(min(int(options["show"]), len(data.in_file_order)))]
    if options["json"] == "false":
        show_preview(start.config, data, recipe.rows, rows)
    return {
        **dataclasses.asdict(data.audit),
        "max_length": data.max_length,
        "train_sequences": len(data.train),
        "held_out_sequences": 0 if data.held_out is None else len(data.held_out),
        "notes": data.notes,
        "warnings": data.warnings,
        "rows": [recipe.rows.texts(row, decoder(data)) | row for row in rows],
    }


if __name__ == "__main__":
    sys.exit(run_tool(preview, __doc__, {"recipe": DEFAULT_RECIPE, "show": 3}, sys.argv[1:]))
