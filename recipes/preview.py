"""Show what the model will see, and which tokens it will be trained on.

Usage: python -m recipes.preview [recipe=sft|dpo] [show=3] [json=true] [the run's overrides]

It prepares the data as the run will, and the run then finds it in the cache. It loads no weights and needs no GPU.
"""

from __future__ import annotations

import dataclasses
import os
import sys
from pathlib import Path
from typing import Any

from recipes import dpo, preflight, sft
from recipes.core.commands.progress import busy
from recipes.core.commands.terminal import STDERR, diverted
from recipes.core.commands.tool import run_tool
from recipes.core.composing.compose import compose
from recipes.core.errors import UserError
from recipes.core.models.base_model import resolve_model
from recipes.core.models.hub import limit_hub_traffic, naming_download
from recipes.results.preview import described_row, show_preview

_RECIPES = {recipe.name: recipe for recipe in (sft.RECIPE, dpo.RECIPE)}


def preview(options: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    limit_hub_traffic()
    recipe = _RECIPES[options["recipe"]]
    start, plugins = preflight.check_without_devices(recipe, compose(recipe.name, overrides))
    if missing := preflight.unmet_needs(start.config):
        raise UserError(*missing)
    with busy("preparing the data"), diverted(Path(os.devnull), STDERR), naming_download(start.config):
        model = resolve_model(start.base, start.adapter)
        data = preflight.prepare_rows(start, model, plugins, pairs=recipe.takes_pairs)
    rows = [data.in_file_order[index] for index in range(min(int(options["show"]), len(data.in_file_order)))]
    if options["json"] == "false":
        show_preview(start.config, data, rows, pairs=recipe.takes_pairs)
    return {
        **dataclasses.asdict(data.audit),
        "max_length": data.max_length,
        "train_sequences": len(data.train),
        "held_out_sequences": 0 if data.held_out is None else len(data.held_out),
        "notes": data.notes,
        "warnings": data.warnings,
        "rows": [described_row(row, data.tokenizer) for row in rows],
    }


if __name__ == "__main__":
    sys.exit(run_tool(preview, __doc__, {"recipe": tuple(_RECIPES), "show": 3}, sys.argv[1:]))
