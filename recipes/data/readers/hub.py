"""Downloads the rows of a hub dataset. Afterwards they are read from this machine without asking the hub again."""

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
    """Return the paths of the local Arrow files that hold a hub dataset's rows, downloading them if need be.

    `held_out` asks for an evaluation split in place of `config.split`. `refresh` asks the hub even if files are cached.
    """
    index_path = _index_path(repo, config, held_out)
    if index_path.is_file() and not refresh:
        files = json.loads(index_path.read_bytes())["files"]
        if files and all(Path(file).is_file() for file in files):
            return files

    import datasets

    pinned_config = config.model_copy(update={"revision": _resolve_commit(repo, config.revision)})
    dataset = _load_split(repo, pinned_config, held_out)
    if config.max_rows is not None:  # the rows were streamed, so `datasets` has kept no files
        folder = index_path.with_name(f"rows-{os.getpid()}")
        dataset.save_to_disk(folder)
        dataset = datasets.load_from_disk(folder)
    files = [file["filename"] for file in dataset.cache_files]

    # A resumed run asks for the commit, so the files are recorded under that too.
    for path in (index_path, _index_path(repo, pinned_config, held_out)):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps({"files": files, "revision": pinned_config.revision}))
    return files


def cached_revision(repo: str, config: DatasetConfig) -> str | None:
    """Return the commit of a hub dataset at which its training rows were downloaded."""
    index_path = _index_path(repo, config, held_out=False)
    return json.loads(index_path.read_bytes())["revision"]


def _index_path(repo: str, config: DatasetConfig, held_out: bool) -> Path:
    """Return the path of the JSON file that records which cached files, at which commit, answer this request."""
    import datasets

    request = [repo, config.revision, config.subset, config.data_dir, config.split, config.max_rows, held_out]
    folder = folder_name(repo, digest=digest_of(request))
    return Path(datasets.config.HF_DATASETS_CACHE, "tunewright", folder, "index.json")


def _resolve_commit(repo: str, revision: str | None) -> str | None:
    """Return the commit that a dataset's revision points to, or the revision itself if the hub cannot be reached."""
    from huggingface_hub import dataset_info

    with explaining_hub_errors("dataset", repo):
        if not hub_is_reachable():
            return revision
        return dataset_info(repo, revision=revision).sha


def _load_split(repo: str, config: DatasetConfig, held_out: bool) -> Any:
    """Download one split of a hub dataset, or only its first `max_rows` rows, and return it as a `Dataset`."""
    import datasets

    arguments: dict[str, Any] = {
        "path": repo,
        "name": config.subset,
        "data_dir": config.data_dir,
        "revision": config.revision,
    }
    try:
        with explaining_hub_errors("dataset", repo), cache_only(not hub_is_reachable()):
            builder = datasets.load_dataset_builder(**arguments)
            files_by_split = builder.config.data_files or {}  # unknown for a dataset that only the cache has
            splits = [str(name) for name in files_by_split or builder.info.splits or ()]
            split = _choose_split(splits, repo, config, held_out)
            if split in files_by_split:  # `datasets` would download every split, whichever it is asked for
                arguments["data_files"] = {split: list(files_by_split[split])}
                arguments["data_dir"] = None

            streaming = config.max_rows is not None  # so that a huge set is not downloaded for its first rows
            dataset = datasets.load_dataset(
                **arguments, split=split, streaming=streaming, verification_mode="no_checks"
            )
            if streaming:
                return _first_rows(dataset, config.max_rows)
            return dataset
    except (ValueError, FileNotFoundError, RuntimeError) as error:
        raise UserError(
            f"the dataset {repo} cannot be loaded: {' '.join(str(error).split())}\n"
            "Check dataset.path, dataset.subset and dataset.data_dir."
        ) from error


def _choose_split(splits: list[str], repo: str, config: DatasetConfig, held_out: bool) -> str:
    """Return the first evaluation split if `held_out` asks for one and there is one, and otherwise `dataset.split`."""
    if held_out:
        for name in splits:
            if name.startswith(HELD_OUT_SPLITS):
                return name

    if config.split not in splits:
        hint = did_you_mean(config.split, splits)
        raise UserError(f"{repo} has no split {config.split}.{hint} Set dataset.split to one of {', '.join(splits)}.")
    return config.split


def _first_rows(stream: Any, count: int | None) -> Any:
    """Return a streamed dataset's first rows as a `Dataset`. Its features are kept, as they hold the class names."""
    import datasets

    features = stream.features
    if features:
        stream = stream.decode(False)  # leave images as bytes
    rows = list(itertools.islice(stream, count))
    return datasets.Dataset.from_list(rows, features=features)
