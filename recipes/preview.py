"""Show what the model will see, and which tokens it will be trained on.

Usage: python -m recipes.preview [recipe=NAME|FILE.py] [show=3] [json=true] [the arguments of a run or a sweep]

It prepares the data as the run will, and the run then finds it in the cache. It loads no weights and needs no GPU.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from pathlib import Path
from typing import Any

from recipes.cli.each_job import for_each_job
from recipes.cli.preview_view import exact_decoder, show_preview
from recipes.cli.tool import run_tool
from recipes.config.recipes import DEFAULT_RECIPE, find_recipe
from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.rows import Row, RowKind
from recipes.core.run import PreparedData, Recipe
from recipes.images.references import IMAGE_REFS, images_of
from recipes.pipeline.checks import check_without_devices, unmet_needs
from recipes.pipeline.preparation import naming_download, settled_rows, settled_start
from recipes.terminal.console import STDERR, divert_to_log
from recipes.terminal.progress import busy


def preview(options: dict[str, str], arguments: list[str]) -> dict[str, Any]:
    """Preview a run, or each job of a sweep, and return the command's JSON."""
    recipe = find_recipe(options["recipe"])
    return for_each_job(recipe, arguments, functools.partial(_preview_run, recipe, options))


def _preview_run(recipe: Recipe, options: dict[str, str], config: Config) -> dict[str, Any]:
    """Prepare one run's data, show its first rows, and return its JSON."""
    start, plugins = check_without_devices(recipe, config)
    missing = unmet_needs(start.config)
    if missing:
        raise UserError(*missing)
    with busy("preparing the data"), divert_to_log(Path(os.devnull), STDERR), naming_download(recipe, start.config):
        start = settled_start(start)
        config, data = settled_rows(recipe, start, start.resolve(), plugins)

    count = min(int(options["show"]), len(data.in_file_order))
    rows = [data.in_file_order[index] for index in range(count)]
    if options["json"] == "false":
        show_preview(config, data, recipe.rows, rows)
    return {
        **dataclasses.asdict(data.audit),
        "max_length": data.max_length,
        "train_sequences": len(data.train),
        "held_out_sequences": len(data.held_out or ()),
        "notes": data.notes,
        "warnings": data.warnings,
        "rows": [_in_json(row, data, recipe.rows) for row in rows],
    }


def _in_json(row: Row, data: PreparedData, kind: RowKind) -> dict[str, Any]:
    """Return a row's decoded texts and its token ids, with the size of each of its images if the run has images."""
    shown: dict[str, Any] = kind.texts(row, exact_decoder(data))
    shown |= {name: value for name, value in row.items() if name not in ("cells", IMAGE_REFS)}
    if data.vision:
        shown["images"] = []
        for image in images_of(row):
            tokens = data.vision.expansion(image).tokens
            shown["images"].append({"name": image.name, "width": image.width, "height": image.height, "tokens": tokens})
    return shown


if __name__ == "__main__":
    sys.exit(run_tool(preview, __doc__, {"recipe": DEFAULT_RECIPE, "show": 3}, sys.argv[1:]))
