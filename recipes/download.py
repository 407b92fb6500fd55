"""Cache a run's model, tokenizer and data, for compute nodes with no network.

Usage: python -m recipes.download [recipe=NAME|FILE.py] [json=true] [the arguments of a run or a sweep]

Run it where there is a network, with the cache (HF_HOME) that the compute nodes see. Devices and layout play no
part, so a login node without GPUs will do. It fetches the newest revision, unless model.revision names one.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from recipes.cli.each_job import for_each_job
from recipes.cli.tool import run_tool
from recipes.config.recipes import DEFAULT_RECIPE, find_recipe
from recipes.core.config import Config
from recipes.core.errors import Problems
from recipes.core.run import BaseModel
from recipes.data.prepare import check_data
from recipes.data.readers.selection import select_sources
from recipes.data.tokenize.tokenizer import load_tokenizer, load_vocabulary
from recipes.images.vision import fetch_processor, takes_images
from recipes.methods.components import find_components
from recipes.models.base_model import check_model_name
from recipes.models.hub import fetch_weights, hub_is_reachable, refresh_model
from recipes.models.loading import model_config
from recipes.run_folder.earlier_run import Start, find_start
from recipes.terminal.console import say


def download(options: dict[str, str], arguments: list[str]) -> dict[str, Any]:
    """Fetch all that a run reads, or all that the jobs of a sweep read, and return the command's JSON."""
    return for_each_job(find_recipe(options["recipe"]), arguments, _download_for_run)


def _download_for_run(config: Config) -> dict[str, Any]:
    """Fetch all that one run reads, and return its JSON."""
    start = find_start(config)
    config = start.config
    problems = Problems()
    with problems.collecting():
        check_model_name(start.base.name)
    with problems.collecting():
        check_data(config, has_table=False)
    problems.raise_if_any()

    model = _fetch_all_but_the_weights(start)
    datasets = _fetch_datasets(config)
    fetch_weights(model.name, model.revision)
    if model.revision:
        say(f"The model {model.name} is in the cache, at commit {model.revision}.")
    else:
        say(f"The model {model.name} is a folder.")
    _fetch_frozen_models(config)

    say("A run with the same overrides needs no network now.")
    return {"model": model.name, "revision": model.revision, "datasets": datasets}


def _fetch_all_but_the_weights(start: Start) -> BaseModel:
    """Fetch the model's config, its tokenizer and any image processor, and return the model with its commit."""
    settings = start.config.model
    if not Path(start.base.name).is_dir() and hub_is_reachable():
        refresh_model(start.base.name, start.base.revision, with_code=settings.trust_remote_code)
    model = start.resolve()
    load_vocabulary(settings, model)
    if takes_images(model_config(model, settings.trust_remote_code)):
        fetch_processor(model)
    return model


def _fetch_datasets(config: Config) -> list[dict[str, Any]]:
    """Fetch each source of rows that is on the hub, and return its name and its files in the cache."""
    datasets = []
    for source in select_sources(config.dataset).all:
        if source.is_on_hub:
            files = source.fetch(refresh=hub_is_reachable())
            datasets.append({"path": str(source), "files": [str(file) for file in files]})
            say(f"The dataset {source} is in the cache.")
    return datasets


def _fetch_frozen_models(config: Config) -> None:
    """Fetch the tokenizer and the weights of each model that the run holds beside the one that it trains."""
    for component in find_components(config):
        for model in component.models:
            load_tokenizer(config.model, model)
            fetch_weights(model.name, model.revision)
            name, _ = component.panel_line()
            say(f"The {component.key} {name} is there too.")


if __name__ == "__main__":
    sys.exit(run_tool(download, __doc__, {"recipe": DEFAULT_RECIPE}, sys.argv[1:]))
