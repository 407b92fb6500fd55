"""The rows of a hub dataset. Once fetched, they are read from this machine without asking the hub again."""

from __future__ import annotations

import itertools
import json
import os
from pathlib import Path
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.core.errors import UserError, did_you_mean
from recipes.data.readers.splits import HELD_OUT_SPLITS
from recipes.models.hub import cache_only, explaining_hub_errors, hub_is_reachable
from recipes.run_folder.durable import write_whole
from recipes.run_folder.identity import digest_of, folder_name


def cached_files(repo: str, config: DatasetConfig, *, held_out: bool, refresh: bool = False) -> list[str]:
    """The Arrow files that hold the rows, fetched if need be."""
    index = _index(repo, config, held_out)
    files = json.loads(index.read_bytes())["files"] if index.is_file() and not refresh else []
    if files and all(Path(file).is_file() for file in files):
        return files

    import datasets

    pinned = config.model_copy(update={"revision": _commit(repo, config.revision)})
    rows = _load(repo, pinned, held_out)
    if config.max_rows is not None:  # streamed, so `datasets` has kept nothing
        copy = index.with_name(f"rows-{os.getpid()}")
        rows.save_to_disk(copy)
        rows = datasets.load_from_disk(copy)
    files = [file["filename"] for file in rows.cache_files]
    for path in (index, _index(repo, pinned, held_out)):  # a run that is continued asks for the commit
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps({"files": files, "revision": pinned.revision}))
    return files


def cached_revision(repo: str, config: DatasetConfig) -> str | None:
    """The commit that the training rows were fetched at."""
    return json.loads(_index(repo, config, held_out=False).read_bytes())["revision"]


def _index(repo: str, config: DatasetConfig, held_out: bool) -> Path:
    import datasets

    wanted = [repo, config.revision, config.subset, config.data_dir, config.split, config.max_rows, held_out]
    return Path(
        datasets.config.HF_DATASETS_CACHE, "tunewright", folder_name(repo, digest=digest_of(wanted)), "index.json"
    )


def _commit(repo: str, revision: str | None) -> str | None:
    from huggingface_hub import dataset_info

    with explaining_hub_errors("dataset", repo):
        return dataset_info(repo, revision=revision).sha if hub_is_reachable() else revision


def _load(repo: str, config: DatasetConfig, held_out: bool) -> Any:
    import datasets

    source: dict[str, Any] = {
        "path": repo,
        "name": config.subset,
        "data_dir": config.data_dir,
        "revision": config.revision,
    }
    try:
        with explaining_hub_errors("dataset", repo), cache_only(not hub_is_reachable()):
            builder = datasets.load_dataset_builder(**source)
            files = builder.config.data_files or {}  # which are not known of a dataset that only the cache has
            split = _split_among(list(map(str, files or builder.info.splits or ())), repo, config, held_out)
            if files and split in files:  # `datasets` would download every split, whichever it is asked for
                source |= {"data_files": {split: list(files[split])}, "data_dir": None}
            streaming = config.max_rows is not None  # so that a huge set is not downloaded for its first rows
            rows = datasets.load_dataset(**source, split=split, streaming=streaming, verification_mode="no_checks")
            if streaming:
                return _first_rows(rows, config.max_rows)
            return rows
    except (ValueError, FileNotFoundError, RuntimeError) as error:
        raise UserError(
            f"the dataset {repo} cannot be loaded: {' '.join(str(error).split())}\n"
            "Check dataset.path, dataset.subset and dataset.data_dir."
        ) from error


def _split_among(splits: list[str], repo: str, config: DatasetConfig, held_out: bool) -> str:
    tests = [name for name in splits if name.startswith(HELD_OUT_SPLITS)]
    split = tests[0] if held_out and tests else config.split
    if split not in splits:
        hint = did_you_mean(split, splits)
        raise UserError(f"{repo} has no split {split}.{hint} Set dataset.split to one of {', '.join(splits)}.")
    return split


def _first_rows(streamed: Any, count: int | None) -> Any:
    """With the stream's features, which hold the names of its classes."""
    import datasets

    features = streamed.features
    rows = list(itertools.islice(streamed.decode(False) if features else streamed, count))
    return datasets.Dataset.from_list(rows, features=features)
