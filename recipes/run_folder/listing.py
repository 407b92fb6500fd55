"""Reads the state, the figure, the labels and the size of each run below a folder. No damage in one stops the rest."""

from __future__ import annotations

import json
import math
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml
from pydantic import ValidationError

from recipes.core.errors import first_line
from recipes.core.figures import LOSS
from recipes.run_folder import folder as files
from recipes.run_folder.folder import CONFIG, MODEL, SUMMARY, NewerFormatError
from recipes.run_folder.migrate import summary_fields
from recipes.run_folder.objective import recorded_ranked_by
from recipes.run_folder.schema import FORMAT_VERSION, RunOutline, RunRecord, Summary, main_figure_of

FINISHED = "finished"
RUNNING = "running"
INTERRUPTED = "interrupted"
UNFINISHED = "unfinished"  # it was killed, so it could not write a summary
FAILED = "failed"
DAMAGED = "damaged"
NEWER = "newer"

# A folder that has two of these is taken for a run's, whatever else it has lost.
_FILES_OF_A_RUN = (CONFIG, SUMMARY, files.LOCK, files.METRICS, files.AUDIT, f"{files.LOGS}/prepare.log")
_SECTIONS_OF_CONFIG = ("model", "dataset", "quantization", "adapter", "parallel", "precision", "train", "plugins")
_WEIGHTS_SUFFIXES = (".safetensors", ".bin")
_READ_ERRORS = (OSError, RecursionError, *files.RECORD_ERRORS)


@dataclass(frozen=True)
class ListedRun:
    """What `runs` shows of one run."""

    folder: Path
    state: str = DAMAGED
    cause: str | None = None  # why the run is damaged, newer or failed
    outline: RunOutline = field(default_factory=RunOutline)  # empty if config.yaml could not be read
    figure_name: str | None = None
    figure: float | None = None  # the final held-out score that the run's recipe is ranked by
    margins_near_zero: bool = False  # whether a preference run's margins are too small for its accuracy to count
    size_bytes: int = 0
    started: float = 0.0  # in seconds since 1970


def list_runs(folder: Path) -> list[ListedRun]:
    """Return the runs below a folder, the newest first. For a run's own folder, return that run."""
    run_folders = [folder] if may_be_run(folder) else files.find_runs(folder, is_run=may_be_run)
    runs = [replace(judge_run(found), size_bytes=_size_of(found), started=_start_time(found)) for found in run_folders]
    return sorted(runs, key=lambda run: run.started, reverse=True)


def may_be_run(folder: Path) -> bool:
    """Return whether a folder has the files of a run, or cannot be read, and so may hide a run."""
    if not os.access(folder, os.R_OK | os.X_OK):
        return True
    found = [name for name in _FILES_OF_A_RUN if os.path.lexists(folder / name)]
    return len(found) >= 2


def judge_run(folder: Path) -> ListedRun:
    """Return a run with the state that both `runs` and `report` give it, but without its size and its time.

    If a file of the run cannot be used, return what was read until then, as damaged or as newer.
    """
    run = ListedRun(folder)
    being_read = "the folder"
    try:
        os.scandir(folder).close()
        being_read = CONFIG
        record = _read_whole_record(folder)
        run = replace(run, outline=record.run, figure_name=_figure_name(record))
        being_read = SUMMARY
        summary = _read_whole_summary(folder)
        if summary is None:
            return _without_summary(run)
        being_read = f"{MODEL}/"
        return _with_summary(run, record, summary)
    except NewerFormatError:
        return replace(run, state=NEWER, cause="a newer Tunewright wrote it. Upgrade to open it.")
    except FileNotFoundError:
        return replace(run, cause=f"{being_read} is missing.")
    except _READ_ERRORS as error:
        return replace(run, cause=f"{being_read} cannot be read ({_describe(error)}).")


def _read_whole_record(folder: Path) -> RunRecord:
    """Read config.yaml, and raise `ValueError` if it was cut short. What is left of such a file is often valid YAML."""
    content = (folder / CONFIG).read_bytes()
    if not content.strip():
        raise ValueError("it is empty")

    record = files.read_record(folder)
    if not content.endswith(b"\n") or not all(record.stored.get(section) for section in _SECTIONS_OF_CONFIG):
        raise ValueError("it is cut short")
    return record


def _read_whole_summary(folder: Path) -> Summary | None:
    """Return the run's summary, or None if it has none. Unlike `read_summary`, refuse any field that is wrong."""
    try:
        content = (folder / SUMMARY).read_bytes()
    except FileNotFoundError:
        return None
    if not content.strip():
        raise ValueError("it is empty")

    stored = json.loads(content)
    if not isinstance(stored, dict) or "format_version" not in stored:
        raise ValueError("it is not a run's summary")
    if stored["format_version"] > FORMAT_VERSION:
        raise NewerFormatError(f"{folder / SUMMARY} has a newer format.")
    summary = Summary.model_validate(summary_fields(stored))
    if summary.status not in (FINISHED, INTERRUPTED, FAILED):
        raise ValueError(f"its status is {summary.status}")
    return summary


def _without_summary(run: ListedRun) -> ListedRun:
    """Return a run that has no summary with its state: it is running, was killed, or has lost its summary."""
    if files.is_in_use(run.folder):
        return replace(run, state=RUNNING)
    if (run.folder / MODEL).exists():
        return replace(run, cause=f"{SUMMARY} is missing.")
    return replace(run, state=UNFINISHED)


def _with_summary(run: ListedRun, record: RunRecord, summary: Summary) -> ListedRun:
    """Return the run with the state and the figure that its summary gives. A finished run must have its weights."""
    run = replace(run, figure=_figure(record, summary), margins_near_zero=summary.margins_near_zero)
    if summary.status == FINISHED and not _has_weights(run.folder / MODEL):
        return replace(run, cause=f"{MODEL}/ has no weights.")
    if summary.failure:
        return replace(run, state=FAILED, cause=summary.failure)
    if summary.error:
        return replace(run, state=summary.status, cause=summary.error.partition("\n")[0])
    return replace(run, state=summary.status)


def _has_weights(model_folder: Path) -> bool:
    return any(file.suffix in _WEIGHTS_SUFFIXES and file.stat().st_size > 0 for file in model_folder.iterdir())


def _figure_name(record: RunRecord) -> str:
    """Return the name of the held-out score that the run's recipe is ranked by. No recipe of a user's is run."""
    ranked_by = recorded_ranked_by(record.run)
    if ranked_by in (None, LOSS.name):
        return main_figure_of(record.stored).name
    return str(ranked_by)


def _figure(record: RunRecord, summary: Summary) -> float | None:
    """Return the final value of the run's figure, if it is finite. A reward is stored as a negative loss."""
    name = _figure_name(record)
    main_figure = main_figure_of(record.stored)
    is_main_figure = name == main_figure.name
    score = summary.score_after(LOSS.name if is_main_figure else name)
    if score is None or not math.isfinite(score):
        return None
    if is_main_figure:
        return main_figure.sign * score + 0  # adding 0 turns -0.0 into 0.0
    return score


def _size_of(folder: Path) -> int:
    """Return the bytes of the files below a folder. No link is followed, and no file counts twice."""
    sizes: dict[tuple[int, int], int] = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # a run that is going on deletes its old checkpoints
                file = os.lstat(f"{parent}/{name}")
                sizes[file.st_dev, file.st_ino] = file.st_size
    return sum(sizes.values())


def _start_time(folder: Path) -> float:
    """Return when the run was last started: the earliest time of the entries that a run writes as it starts.

    config.yaml alone would not do, since new tags change it.
    """
    times = []
    for entry in (folder, folder / CONFIG, folder / files.AUDIT):
        with suppress(OSError):
            times.append(entry.stat().st_mtime)
    return min(times, default=0.0)


def _describe(error: BaseException) -> str:
    """Return in a few words why a file could not be read."""
    if isinstance(error, ValidationError):
        return files.first_problem(error)
    if isinstance(error, yaml.YAMLError | json.JSONDecodeError):
        return "it is cut short, or its syntax is broken"
    if isinstance(error, KeyError | TypeError | AttributeError):
        return "it is not as a run writes it"
    return getattr(error, "strerror", None) or first_line(error)
