"""Finds the files that a path means."""

from __future__ import annotations

import functools
import glob
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from recipes.core.errors import UserError, missing_path
from recipes.data.examples import Remark, Remarks
from recipes.data.readers.containers import READERS, is_image, suffix_of
from recipes.data.readers.data_file import COMPRESSED
from recipes.data.readers.splits import ALL_SPLITS, HELD_OUT_SPLITS, mentions
from recipes.models.adapters import ADAPTER_WEIGHTS
from recipes.models.hub import WEIGHT_FILES, looks_like_hub_id
from recipes.run_folder.folder import is_run_folder, is_sweep_folder

_ABOUT_THE_DATA = ("license", "licence", "readme", "dataset_info", "dataset_infos", "dataset_dict")


def find_files(key: str, path: str, split: str | None, remarks: Remarks | None = None) -> list[Path]:
    """The files to read, in order, or none if the path is a hub id. `key` is the config key that named it.

    Without a `split`, a folder or a glob gives any that is for evaluation.
    """
    named = Path(path)
    if named.is_file():
        return [named]
    if named.is_dir():
        root, found = named, [file for file in _not_results(named.rglob("*"), named) if _is_data(file, named)]
    elif named.exists():
        raise UserError(f"{key}={path} is a pipe or a device, which cannot be read twice. Save the rows to a file.")
    elif glob.has_magic(path):
        matches = map(Path, glob.glob(path, recursive=True))  # noqa: PTH207 (Path.glob takes no root)
        root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), named.parts))
        found = [file for file in _not_results(matches, root) if _is_data(file, file.parent)]
    elif looks_like_hub_id(path) and "/" in path and named.suffix.lower() not in (*READERS, *COMPRESSED, ".zip"):
        return []
    else:
        raise UserError(missing_path(key, path))

    is_named = not named.is_dir() and "*" not in named.suffix and named.suffix  # as in `src/*.py`
    files = sorted(file for file in found if is_named or suffix_of(file) in READERS)
    files = files or sorted(filter(is_image, found))  # each is a row then
    if not files:
        raise UserError(f"{key}={path} has no {', '.join(READERS)} files. Check the path.")
    files = _of_split(files, f"{key}={path}", root, split)
    if remarks is not None:
        remarks.append(Remark(f"files: {_listed(files, root)}"))
        tests = [file for file in files if mentions(file.name, HELD_OUT_SPLITS)]
        if key != "dataset.eval_path" and 0 < len(tests) < len(files):
            leak = (
                f"{_listed(tests, root)} is trained on too. If it is for testing, give it as dataset.eval_path instead."
            )
            remarks.append(Remark(leak, is_warning=True))
        stems = {file.with_suffix("") for file in found if is_image(file)}
        if files[1:] and all(file.suffix == ".txt" and file.with_suffix("") in stems for file in files):
            fix = "To learn from the images, list them in a metadata.csv with the columns file_name and text."
            remarks.append(Remark(f"each text file has an image beside it, which is not read. {fix}", is_warning=True))
        names_images = any(file.stem == "metadata" for file in files)
        others = sorted(file for file in set(found) - set(files) if not (names_images and is_image(file)))
        if others:
            remarks.append(Remark(f"files that are not read: {_listed(others, root)}"))
    return files


def _not_results(files: Iterable[Path], root: Path) -> Iterator[Path]:
    """Runs, sweeps, models and trackers' logs below the root have JSON files too, and may appear during a run."""

    @functools.cache
    def is_result(folder: Path) -> bool:
        is_model = any((folder / name).is_file() for name in (*WEIGHT_FILES, ADAPTER_WEIGHTS))
        is_tracker = folder.name == "wandb" and any(folder.glob("*run-*"))
        return is_model or is_tracker or is_run_folder(folder) or is_sweep_folder(folder)

    return (file for file in files if not any(map(is_result, file.parents[: len(file.parts) - len(root.parts) - 1])))


def _is_data(file: Path, root: Path) -> bool:
    is_hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in file.relative_to(root).parts)
    if is_hidden or not file.is_file() or file.stem.lower() in _ABOUT_THE_DATA:
        return False
    state = file.with_name("state.json")
    if not (state.is_file() and file.with_name("dataset_info.json").is_file()):
        return True
    try:  # `map` leaves its caches beside what `save_to_disk` wrote
        return any(file.name == entry["filename"] for entry in json.loads(state.read_bytes())["_data_files"])
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{state} is damaged. Save the dataset again.") from None


def _of_split(files: list[Path], setting: str, folder: Path, split: str | None) -> list[Path]:
    """Where files are named after splits, the test rows must not be trained on."""

    def named(*splits: str) -> list[Path]:
        return [file for file in files if mentions(str(file.relative_to(folder)), splits)]

    has_splits = (folder / "dataset_dict.json").is_file() or (named("train") and named(*HELD_OUT_SPLITS))
    if split == ALL_SPLITS or (split in ("train", None) and not has_splits):
        return files
    chosen = named(split) if split else named(*HELD_OUT_SPLITS)
    if not chosen:
        raise UserError(
            f"{setting} has no file of the split {split or 'test'}: it has {_listed(files, folder)}. "
            f"Set dataset.split to another, or to {ALL_SPLITS} for every file."
        )
    return chosen


def _listed(files: list[Path], root: Path) -> str:
    names = (str(file.relative_to(root)) for file in files[:3])
    return ", ".join(names) + (f" and {len(files) - 3:,} more" if files[3:] else "")
