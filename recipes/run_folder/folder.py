"""The names of the files in a run's folder, and how to read them."""

from __future__ import annotations

import fcntl
import json
import math
import os
import shlex
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from recipes.core.errors import UserError, first_line
from recipes.run_folder.durable import delete_folder
from recipes.run_folder.migrate import migrate_config, migrated_summary
from recipes.run_folder.schema import FORMAT_VERSION, RunOutline, RunRecord, Summary, flatten
from recipes.system.secrets import hide_in_tree

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
MODEL = "model"
CHECKPOINTS = "checkpoints"
LOGS = "logs"
EVALUATIONS = "evaluations"
SAMPLES = "samples.jsonl"
TRACKER_RUNS = "trackers.json"  # the ids of the run in MLflow and W&B
AUDIT = "audit.json"
REPORT = "report.html"
LOCK = ".lock"

CARD = "README.md"  # in the model's folder

BEST = "best"  # the kind of checkpoint that has only weights, as in best-40/
SEAL = "whole.json"  # in a checkpoint, once all of it is written
OPTIMIZER = "optimizer.pt"  # in a checkpoint

SWEEP_FAILURES = "failures.json"
SWEEP_SETTINGS = "sweep.json"  # has the `objective` of the last command
SWEEP_RECORD = "multirun.yaml"  # Hydra writes this one

# What reading or using a config.yaml raises when the file does not have the shape that a run gives it.
RECORD_ERRORS = (KeyError, TypeError, ValueError, AttributeError, yaml.YAMLError)
# libyaml recurses without a limit, so a long file that is nested deeply enough would crash the process.
_MOST_CHARACTERS_FOR_LIBYAML = 20_000


class NewerFormatError(UserError):
    """A run was written by a release with a newer format than this one knows."""


def is_run_folder(folder: Path) -> bool:
    """Return whether a folder is a run's. One that cannot be read is not."""
    has_config = os.path.isfile(folder / CONFIG)  # noqa: PTH113 (Path.is_file fails without permission)
    return has_config and any((folder / name).exists() for name in (SUMMARY, LOGS, LOCK))


def is_sweep_folder(folder: Path) -> bool:
    """Return whether a folder has a sweep's own files, and at least one run."""
    files = [folder / name for name in (SWEEP_RECORD, SWEEP_SETTINGS, SWEEP_FAILURES)]
    return any(map(os.path.isfile, files)) and has_runs(folder)


def has_runs(folder: Path) -> bool:
    """Return whether there is a run's folder anywhere below this folder."""
    return any(find_runs(folder))


def find_runs(folder: Path, is_run: Callable[[Path], bool] = is_run_folder) -> Iterator[Path]:
    """Yield the folder of each run below a folder, at any depth, in the order of their paths.

    The search enters no run's folder and no hidden folder, and follows a link only if that leads straight to a run.
    """
    for parent, children, _ in os.walk(folder):
        runs = [name for name in sorted(children) if is_run(Path(parent, name))]
        yield from (Path(parent, name) for name in runs)
        children[:] = [name for name in sorted(children) if name not in runs and not name.startswith(".")]


def is_in_use(folder: Path) -> bool:
    """Return whether a process is training in the folder. Unlike taking a FileLock, this changes nothing there."""
    try:
        with (folder / LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def has_steps(folder: Path) -> bool:
    """Return whether the run in the folder has trained at all: it has logged a loss, or saved any weights."""
    if (folder / METRICS).is_file() and '"loss"' in (folder / METRICS).read_text(encoding="utf-8"):
        return True
    return (folder / MODEL).exists() or any((folder / CHECKPOINTS).glob("checkpoint-*"))


def short_name(model: str) -> str:
    """Return the last part of a path or hub id. For a run's model/ folder, return the name of the run."""
    path = Path(model)
    if path.name == MODEL:
        return path.parent.name
    return path.name


def read_record(folder: Path) -> RunRecord:
    """Read a run's config.yaml. Call this inside `reading_record`, which explains a damaged file to the user."""
    return RunRecord(_read_config(folder))


def read_outline(folder: Path) -> tuple[RunOutline, dict[str, Any]]:
    """Return the outline of a run and its settings by dotted keys. Unlike `read_record`, this accepts missing parts."""
    stored = _read_config(folder)
    outline = RunOutline.model_validate(stored.pop("run"))
    return outline, flatten(stored)


def _read_config(folder: Path) -> dict[str, Any]:
    """Return the content of a run's config.yaml in today's form. Refuse a newer format than this release knows."""
    stored = load_yaml((folder / CONFIG).read_text(encoding="utf-8"))
    version = stored["run"]["format_version"]
    if version > FORMAT_VERSION:
        raise NewerFormatError(f"{folder} has format version {version}, from a newer Tunewright. Upgrade to open it.")
    migrate_config(stored)
    return stored


def load_yaml(text: str) -> Any:
    """Return what `yaml.safe_load` does, but use libyaml where PyYAML has it, which is several times as fast."""
    if yaml.__with_libyaml__ and len(text) <= _MOST_CHARACTERS_FOR_LIBYAML:
        with suppress(yaml.YAMLError):  # libyaml refuses the escapes that stand for a path's undecodable bytes
            return yaml.load(text, yaml.CSafeLoader)
    return yaml.safe_load(text)


@contextmanager
def reading_record(folder: Path) -> Iterator[None]:
    """Turn the errors that a damaged config.yaml causes inside this block into a message for the user."""
    try:
        yield
    except RECORD_ERRORS as error:
        cause = first_line(error)
        if isinstance(error, ValidationError):
            cause = first_problem(error)
        raise UserError(f"{folder / CONFIG} is damaged ({cause}). Restore it from a copy.") from None


def first_problem(error: ValidationError) -> str:
    """Describe the first field of a stored file that failed validation."""
    problem = error.errors()[0]
    field = ".".join(str(part) for part in problem["loc"])
    return f"{field or 'its content'}: {problem['msg']}"


def read_summary(folder: Path) -> Summary | None:
    """Return the summary of the run in a folder, or None if the run has written none."""
    stored = _read_summary_file(folder)
    if stored is None:
        return None
    return migrated_summary(stored)


def finished_summary(folder: Path) -> Summary | None:
    """Return the summary of the run in a folder, if that run has finished and still has its model."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # a summary that is damaged is written again
        summary = read_summary(folder)
        if summary and summary.status == "finished" and (folder / MODEL).is_dir():
            return summary
    return None


def _read_summary_file(folder: Path) -> dict[str, Any] | None:
    """Return the content of summary.json, if there is one. If the run has moved, its paths name the new place."""
    path = folder / SUMMARY
    if not path.is_file():
        return None

    stored = json.loads(path.read_text(encoding="utf-8"))
    if stored.get("output_dir") not in (None, str(folder.resolve())):
        stored["output_dir"] = str(folder.resolve())
        verdict = stored.get("verdict")
        if verdict:
            verdict["next"] = _pointed_at(folder, verdict["next"])
    return stored


def _pointed_at(folder: Path, command: str) -> str:
    """Rewrite a command so that its `run=` and its config.yaml point to this folder."""
    words = []
    for word in shlex.split(command):
        if word.startswith("run="):
            words.append(f"run={folder}")
        elif Path(word).name == CONFIG:
            words.append(str(folder / CONFIG))
        else:
            words.append(word)
    return shlex.join(words)


def read_log(folder: Path) -> list[dict[str, Any]]:
    """Return the entries of metrics.jsonl, without a last line that is still being written."""
    if not (folder / METRICS).is_file():
        return []
    lines = (folder / METRICS).read_bytes().splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.endswith(b"\n")]


def checkpoint_steps(folder: Path, kind: str = "checkpoint") -> list[int]:
    """Return the steps of a run's checkpoints, the latest first.

    Checkpoints of the kind `BEST` have only weights, so no run continues from one.
    """
    steps = []
    for checkpoint in (folder / CHECKPOINTS).glob(f"{kind}-*"):
        number = checkpoint.name.partition("-")[2]
        if number.isdecimal():
            steps.append(int(number))
    return sorted(steps, reverse=True)


def checkpoint_folder(folder: Path, step: int, kind: str = "checkpoint") -> Path:
    return folder / CHECKPOINTS / f"{kind}-{step}"


def is_checkpoint_folder(path: Path) -> bool:
    """Return whether a path has the form RUN/checkpoints/checkpoint-STEP or RUN/checkpoints/best-STEP."""
    kind, _, step = path.name.partition("-")
    if kind not in ("checkpoint", BEST) or not step.isdecimal():
        return False
    return path.parent.name == CHECKPOINTS and is_run_folder(path.parent.parent)


def delete_other_best_checkpoints(folder: Path, steps: Iterable[int | None]) -> None:
    """Delete the run's best-STEP/ folders, except those of these steps."""
    for step in set(checkpoint_steps(folder, BEST)).difference(steps):
        delete_folder(checkpoint_folder(folder, step, BEST))


def remove(entry: Path) -> None:
    """Delete a file, or a folder with all that it holds."""
    if entry.is_dir():
        shutil.rmtree(entry, ignore_errors=True)
    else:
        entry.unlink()


def to_json(value: Any, indent: int | None = None) -> str:
    """Return JSON without secrets that any parser reads: NaN and infinity, which the standard lacks, become null."""
    return json.dumps(_with_finite_numbers(hide_in_tree(value)), indent=indent, default=str)


def _with_finite_numbers(value: Any) -> Any:
    """Return a value, or a copy of nested dictionaries, with None in place of NaN and infinity."""
    if isinstance(value, dict):
        return {key: _with_finite_numbers(inner) for key, inner in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
