"""Cache a run's model, tokenizer and data, for compute nodes with no network.

Usage: python -m recipes.download [recipe=NAME|FILE.py] [json=true] [FILE.yaml] [the run's overrides]

Run it where there is a network, with the cache (HF_HOME) that the compute nodes see. Devices and layout play no
part, so a login node without GPUs will do. It fetches the newest revision, unless model.revision names one.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from recipes.cli.run_file import compose_run
from recipes.cli.tool import run_tool
from recipes.config.recipes import DEFAULT_RECIPE, find_recipe
from recipes.core.errors import Problems
from recipes.data.prepare import check_data
from recipes.data.readers.selection import select_sources
from recipes.data.tokenize.tokenizer import load_tokenizer, load_vocabulary
from recipes.images.vision import fetch_processor, takes_images
from recipes.models.base_model import check_model_name
from recipes.models.hub import fetch_weights, hub_is_reachable, refresh_model
from recipes.models.loading import model_config
from recipes.planning.teacher import find_teacher
from recipes.run_folder.earlier_run import find_start
from recipes.terminal.console import say


def download(options: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    start = find_start(compose_run(find_recipe(options["recipe"]), overrides))
    config, problems = start.config, Problems()
    with problems.collecting():
        check_model_name(start.base.name)
    with problems.collecting():
        check_data(config, has_table=False)
    problems.raise_if_any()

    if not Path(start.base.name).is_dir() and hub_is_reachable():
        refresh_model(start.base.name, start.base.revision, with_code=config.model.trust_remote_code)
    model = start.resolve()
    load_vocabulary(config.model, model)
    if takes_images(model_config(model, config.model.trust_remote_code)):
        fetch_processor(model)
    datasets = []
    for source in select_sources(config.dataset).all:
        if source.is_on_hub:
            datasets.append({"path": str(source), "files": list(map(str, source.fetch(refresh=hub_is_reachable())))})
            say(f"The dataset {source} is in the cache.")
    fetch_weights(model.name, model.revision)
    say(
        f"The model {model.name} is "
        + (f"in the cache, at commit {model.revision}." if model.revision else "a folder.")
    )
    if teacher := find_teacher(config):
        load_tokenizer(config.model, teacher.model)
        fetch_weights(teacher.model.name, teacher.model.revision)
        say(f"The teacher {config.teacher.name} is there too.")
    say("A run with the same overrides needs no network now.")
    return {"model": model.name, "revision": model.revision, "datasets": datasets}


if __name__ == "__main__":
    sys.exit(run_tool(download, __doc__, {"recipe": DEFAULT_RECIPE}, sys.argv[1:]))
