"""Which run may write to a folder: locking it, telling the same run from another, and undoing a start that failed."""

from __future__ import annotations

import itertools
import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import yaml

from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.run_folder.durable import PARTIAL, explaining_disk_trouble, write_whole
from recipes.run_folder.folder import (
    CONFIG,
    LOCK,
    LOGS,
    RECORD_ERRORS,
    REPORT,
    SUMMARY,
    checkpoint_steps,
    finished_summary,
    has_steps,
    is_run_folder,
    read_record,
    read_summary,
    remove,
    to_json,
)
from recipes.run_folder.lock import locked_folder
from recipes.run_folder.migrate import has_earlier_defaults
from recipes.run_folder.schema import RESULT_DIFFERENCES_IN_WORDS, RunRecord, Summary, flatten
from recipes.run_folder.set_aside import set_aside
from recipes.system.secrets import hide_in_tree

# What a run does if its folder holds a run already: continue that one, take NAME-2, or move that one to NAME.old-1.
IfTaken = Literal["continue", "go beside", "set aside"]

_LENGTH_KEYS = {"train.max_steps", "train.num_train_epochs"}  # an unfinished run may change these


@dataclass(frozen=True)
class Claim:
    """The folder that a run has been given."""

    folder: Path
    finished: Summary | None = None  # the summary, if this very run has finished there already
    writes: bool = True  # whether this process is the one that writes there
    is_shared: bool = True  # whether all nodes see this one folder
    set_aside: Path | None = None  # where the run that was in the folder is now


@contextmanager
def claim_folder(wanted: Path, record: RunRecord, if_taken: IfTaken, hydra_files: Sequence[Path]) -> Iterator[Claim]:
    """Lock a folder for the run that `record` describes, and write the run's config.yaml there.

    If the run proves to be a user's mistake before its first step, everything is put back as it was. Hydra may have
    written `hydra_files` there already. They leave a folder free, and are never deleted.
    """
    if if_taken == "go beside":
        wanted = _first_free_variant(wanted, hydra_files)
    if if_taken != "set aside" or not is_run_folder(wanted):
        with _start_or_continue(wanted, record, hydra_files) as claim:
            yield claim
        return

    with locked_folder(wanted, LOCK, "training"):
        moved_to = set_aside(wanted)
    try:
        with _start_or_continue(wanted, record, hydra_files) as claim:
            yield replace(claim, set_aside=moved_to)
    except UserError:
        with suppress(OSError):  # which means that the new run has steps, and keeps the folder
            moved_to.rename(wanted.resolve())
        raise


def holds_run_with_earlier_defaults(folder: Path, config: Config) -> bool:
    """Return whether an earlier release began a run in this folder that the command may mean to continue.

    That is a run of the same recipe, on data of the same name unless the command names the folder.
    """
    if config.fresh or not is_run_folder(folder) or _failed_before_first_step(folder):
        return False
    try:
        record = read_record(folder)
        if not has_earlier_defaults(record) or record.run.recipe != config.recipe:
            return False
        return bool(config.output_dir) or _data_name(record.dataset.path) == _data_name(config.dataset.path)
    except (OSError, UserError, *RECORD_ERRORS):
        return False


def _data_name(path: str | None) -> str:
    """Return the part of a data path that goes into the name of a run's default folder."""
    return Path(path or "").resolve().stem


@contextmanager
def _start_or_continue(folder: Path, record: RunRecord, hydra_files: Sequence[Path]) -> Iterator[Claim]:
    """Claim a folder that is free or holds this same run, and refuse any other. A finished run is left untouched."""
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    was_free = _is_free(folder, hydra_files)
    if not was_free and not _failed_before_first_step(folder):
        _check_same_run(folder, record)
        summary = finished_summary(folder)
        if summary:
            yield Claim(folder, summary)
            return

    with locked_folder(folder, LOCK, "training"):
        summary = finished_summary(folder)
        if summary:  # another process has finished the run since we looked
            yield Claim(folder, summary)
            return

        _prepare_folder(folder, record)
        try:
            yield Claim(folder)
        except UserError:
            if was_free and not has_steps(folder):
                _undo_start(folder, new_folders, hydra_files)
            raise


def _prepare_folder(folder: Path, record: RunRecord) -> None:
    """Write config.yaml, and delete the half-written files, the summary and the report of an earlier attempt."""
    with explaining_disk_trouble(folder):
        for leftover in folder.glob(f".*{PARTIAL}"):
            remove(leftover)
        write_whole(folder / CONFIG, yaml.safe_dump(hide_in_tree(record.stored), sort_keys=False, allow_unicode=True))
        (folder / LOGS).mkdir(exist_ok=True)
        for outdated in (SUMMARY, REPORT):
            (folder / outdated).unlink(missing_ok=True)


def _undo_start(folder: Path, new_folders: list[Path], hydra_files: Sequence[Path]) -> None:
    """Delete what a run has written, and those of its folder and that folder's parents that were made for it."""
    for entry in _entries_apart_from(hydra_files, folder):
        remove(entry)
    for path in new_folders:
        with suppress(OSError):  # another run may be using a parent by now
            path.rmdir()


def _failed_before_first_step(folder: Path) -> bool:
    """Return whether the folder's run failed without training. It has nothing to lose, so any run may replace it."""
    try:
        if not is_run_folder(folder):
            return False
        summary = read_summary(folder)
        return summary is not None and summary.status == "failed" and not has_steps(folder)
    except (OSError, ValueError, TypeError, AttributeError):
        return False


def _is_free(folder: Path, hydra_files: Sequence[Path]) -> bool:
    """Return whether a folder is missing, or has only Hydra's files and what a run leaves if killed as it starts."""
    if not folder.exists():
        return True
    if not folder.is_dir():
        return False
    entries = _entries_apart_from(hydra_files, folder)
    return all(entry.name == LOCK or entry.match(f".{CONFIG}.*{PARTIAL}") for entry in entries)


def _entries_apart_from(files: Sequence[Path], folder: Path) -> list[Path]:
    """Return the entries of a folder that neither are nor hold any of these files."""
    return [entry for entry in folder.iterdir() if not any(file.is_relative_to(entry.resolve()) for file in files)]


def _first_free_variant(wanted: Path, hydra_files: Sequence[Path]) -> Path:
    """Return the first free folder among NAME, NAME-2, NAME-3 and so on."""
    if wanted.name in ("", ".."):
        wanted = wanted.resolve()
    if _is_free(wanted, hydra_files):
        return wanted
    variants = (wanted.with_name(f"{wanted.name}-{number}") for number in itertools.count(2))
    return next(folder for folder in variants if _is_free(folder, hydra_files))


def _check_same_run(folder: Path, record: RunRecord) -> None:
    """Refuse a folder that holds another run than `record` describes, and say how the two differ.

    An unfinished run may be given another length, as long as it has not gone past the new end.
    """
    try:
        stored = read_record(folder)
        last_checkpoint = max(checkpoint_steps(folder), default=0)
    except (OSError, *RECORD_ERRORS):
        raise UserError(f"{folder} exists and is not a run's folder. Name another output_dir=.") from None
    if stored.run.fingerprint == record.run.fingerprint:
        return

    before = flatten(stored.fingerprinted())
    now = flatten(json.loads(to_json(record.fingerprinted())))  # with its secrets hidden, as the stored ones are
    changed = [key for key in before | now if before.get(key) != now.get(key)]
    is_finished = finished_summary(folder) is not None
    only_length_changed = bool(changed) and set(changed) <= _LENGTH_KEYS
    if only_length_changed and record.run.steps >= last_checkpoint and not is_finished:
        return

    differences = ""
    for key in changed:
        in_words = RESULT_DIFFERENCES_IN_WORDS.get(key, f"{key} was {before.get(key)}, and is {now.get(key)}")
        differences += f"\n  {in_words}"
    kind_of_run = "finished run" if is_finished else "run"
    advice = _advice_for_taken_folder(folder, is_finished=is_finished, has_checkpoint=last_checkpoint > 0)
    raise UserError(
        f"{folder} holds a {kind_of_run} with other data or settings:{differences or ' a secret differs.'}\n{advice}"
    )


def _advice_for_taken_folder(folder: Path, *, is_finished: bool, has_checkpoint: bool) -> str:
    """Return what to tell a user whose command names a folder that holds another run."""
    if not is_finished and not has_checkpoint:
        return "Name another output_dir=, or add fresh=true to move that run aside."

    first_step = ""
    if not is_finished:
        first_step = f"finish it on its own data and settings with {shlex.quote(f'resume={folder}')}, then "
    as_model = shlex.quote(f"model.name={folder}")
    return (
        f"To keep what it has learnt, {first_step}train on from its result: give {as_model}, and leave out resume= and "
        "output_dir=.\nTo start over, add fresh=true. That keeps this run too."
    )
