"""Finds the data files that a path, a folder or a glob names."""

from __future__ import annotations

import functools
import glob
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from recipes.core.errors import UserError, missing_path
from recipes.data.examples import Remark, Remarks
from recipes.data.readers.containers import READERS_BY_SUFFIX, is_image
from recipes.data.readers.data_file import COMPRESSED_SUFFIXES, data_suffix
from recipes.data.readers.splits import ALL_SPLITS, HELD_OUT_SPLITS, mentions_split
from recipes.models.adapters import ADAPTER_WEIGHTS
from recipes.models.hub import WEIGHT_FILES, looks_like_hub_id
from recipes.run_folder.folder import is_run_folder, is_sweep_folder

# Files with these stems describe a dataset, and hold none of its rows.
_DESCRIPTION_STEMS = ("license", "licence", "readme", "dataset_info", "dataset_infos", "dataset_dict")
_HIDDEN_PREFIXES = (".", "~$", "__MACOSX")
_MAX_LISTED_FILES = 3


def find_files(key: str, path: str, split: str | None, remarks: Remarks) -> list[Path]:
    """Return the files to read for a path, in order, or an empty list if the path is the id of a hub dataset.

    `key` is the config key that gave the path. Of a folder or a glob, only the files of `split` are returned; None
    stands for any evaluation split. Notes on which files are read are appended to `remarks`.
    """
    location = Path(path)
    if location.is_file():
        return [location]

    glob_suffix = ""
    if location.is_dir():
        root = location
        candidates = [file for file in _outside_output_folders(root.rglob("*"), root) if _may_hold_data(file, root)]
    elif location.exists():
        raise UserError(f"{key}={path} is a pipe or a device, which cannot be read twice. Save the rows to a file.")
    elif glob.has_magic(path):
        root = _glob_root(location)
        matches = map(Path, glob.glob(path, recursive=True))  # noqa: PTH207 (Path.glob takes no root)
        candidates = [file for file in _outside_output_folders(matches, root) if _may_hold_data(file, file.parent)]
        glob_suffix = location.suffix
    elif _is_hub_dataset(path):
        return []
    else:
        raise UserError(missing_path(key, path))

    files = _readable_files(candidates, glob_suffix)
    if not files:
        raise UserError(f"{key}={path} has no {', '.join(READERS_BY_SUFFIX)} files. Check the path.")
    files = _files_of_split(files, f"{key}={path}", root, split)
    remarks.extend(_remarks_on_files(key, files, candidates, root))
    return files


def _glob_root(pattern: Path) -> Path:
    """Return the folder that a glob starts from: the parts of the pattern before the first wildcard."""
    return Path(*itertools.takewhile(lambda part: not glob.has_magic(part), pattern.parts))


def _is_hub_dataset(path: str) -> bool:
    """Return whether a path that does not exist looks like a hub dataset's `owner/name`, and not like a file."""
    has_file_suffix = Path(path).suffix.lower() in (*READERS_BY_SUFFIX, *COMPRESSED_SUFFIXES, ".zip")
    return looks_like_hub_id(path) and "/" in path and not has_file_suffix


def _readable_files(candidates: list[Path], glob_suffix: str) -> list[Path]:
    """Return, sorted, the candidates whose suffix has a reader, or the images among them if there are no such files.

    A glob that spells out its suffix, as `src/*.py` does, keeps every candidate.
    """
    if glob_suffix and "*" not in glob_suffix:
        return sorted(candidates)
    files = sorted(file for file in candidates if data_suffix(file) in READERS_BY_SUFFIX)
    if files:
        return files
    return sorted(file for file in candidates if is_image(file))  # each image is a row then


def _remarks_on_files(key: str, files: list[Path], candidates: list[Path], root: Path) -> Iterator[Remark]:
    """Yield notes on which candidates are read (`files`) and which are not, and warnings of likely mistakes."""
    yield Remark(f"files: {_list_files(files, root)}")

    test_files = [file for file in files if mentions_split(file.name, HELD_OUT_SPLITS)]
    if key != "dataset.eval_path" and 0 < len(test_files) < len(files):
        fix = "If it is for testing, give it as dataset.eval_path instead."
        yield Remark(f"{_list_files(test_files, root)} is trained on too. {fix}", is_warning=True)

    images = {file for file in candidates if is_image(file)}
    image_stems = {image.with_suffix("") for image in images}
    if len(files) > 1 and all(file.suffix == ".txt" and file.with_suffix("") in image_stems for file in files):
        fix = "To learn from the images, list them in a metadata.csv with the columns file_name and text."
        yield Remark(f"each text file has an image beside it, which is not read. {fix}", is_warning=True)

    unread = set(candidates) - set(files)
    if any(file.stem == "metadata" for file in files):  # a metadata file lists the images, so they are read through it
        unread -= images
    if unread:
        yield Remark(f"files that are not read: {_list_files(sorted(unread), root)}")


def _outside_output_folders(files: Iterable[Path], root: Path) -> Iterator[Path]:
    """Yield the files that are not inside a run, a sweep, a model or a tracker's logs somewhere below `root`.

    Such folders have JSON files too, and may appear during a run.
    """
    is_output_folder = functools.cache(_is_output_folder)
    for file in files:
        depth_below_root = len(file.parts) - len(root.parts) - 1
        if not any(is_output_folder(folder) for folder in file.parents[:depth_below_root]):
            yield file


def _is_output_folder(folder: Path) -> bool:
    """Return whether a folder holds a model, an adapter, Weights & Biases' logs, a run or a sweep."""
    is_model = any((folder / name).is_file() for name in (*WEIGHT_FILES, ADAPTER_WEIGHTS))
    is_tracker = folder.name == "wandb" and any(folder.glob("*run-*"))
    return is_model or is_tracker or is_run_folder(folder) or is_sweep_folder(folder)


def _may_hold_data(file: Path, root: Path) -> bool:
    """Return whether a path is a file that may hold rows: not hidden below `root`, and no README, licence or cache."""
    is_hidden = any(part.startswith(_HIDDEN_PREFIXES) for part in file.relative_to(root).parts)
    if is_hidden or not file.is_file() or file.stem.lower() in _DESCRIPTION_STEMS:
        return False

    state_path = file.with_name("state.json")
    is_in_saved_dataset = state_path.is_file() and file.with_name("dataset_info.json").is_file()
    if not is_in_saved_dataset:
        return True

    # `Dataset.map` leaves its caches beside what `save_to_disk` wrote, so only the files in state.json count.
    try:
        state = json.loads(state_path.read_bytes())
        return any(file.name == entry["filename"] for entry in state["_data_files"])
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{state_path} is damaged. Save the dataset again.") from None


def _files_of_split(files: list[Path], setting: str, root: Path, split: str | None) -> list[Path]:
    """Return the files whose paths mention `split`, or any evaluation split if `split` is None.

    This keeps test rows from being trained on. If the files are not named after splits, then `train` and None both
    get every file. `setting` is the `key=path` to quote in an error.
    """

    def files_named(splits: Sequence[str]) -> list[Path]:
        """Return the files whose path below the root mentions one of the splits."""
        return [file for file in files if mentions_split(str(file.relative_to(root)), splits)]

    if split == ALL_SPLITS:
        return files
    has_splits = (root / "dataset_dict.json").is_file() or (files_named(["train"]) and files_named(HELD_OUT_SPLITS))
    if split in ("train", None) and not has_splits:
        return files

    chosen = files_named([split]) if split else files_named(HELD_OUT_SPLITS)
    if not chosen:
        raise UserError(
            f"{setting} has no file of the split {split or 'test'}: it has {_list_files(files, root)}. "
            f"Set dataset.split to another, or to {ALL_SPLITS} for every file."
        )
    return chosen


def _list_files(files: list[Path], root: Path) -> str:
    """Return the first few paths relative to `root`, and a count of the rest: "a.csv, b.csv, c.csv and 2 more"."""
    text = ", ".join(str(file.relative_to(root)) for file in files[:_MAX_LISTED_FILES])
    if len(files) > _MAX_LISTED_FILES:
        text += f" and {len(files) - _MAX_LISTED_FILES:,} more"
    return text
