"""The run folder: its files, and who may write to it."""

from __future__ import annotations

import fcntl
import itertools
import json
import math
import shlex
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import yaml
from filelock import FileLock, Timeout

from recipes.core.errors import UserError, first_line
from recipes.core.run import Summary
from recipes.run_folder.durable import PARTIAL, discard, explaining_disk_trouble, write_whole
from recipes.run_folder.migrate import migrate_record
from recipes.run_folder.set_aside import set_aside
from recipes.system.permissions import usual_umask
from recipes.system.secrets import hide_in_tree

FORMAT_VERSION = 1
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
MODEL = "model"
CHECKPOINTS = "checkpoints"
BEST, SEAL = "best", "whole.json"  # a kind of checkpoint, and the file that makes any whole
OPTIMIZER = "optimizer.pt"  # in a checkpoint
LOGS = "logs"
EVALUATIONS = "evaluations"
SAMPLES = "samples.jsonl"
TRACKER_RUNS = "trackers.json"  # the ids of its runs in MLflow and W&B
AUDIT = "audit.json"
REPORT = "report.html"
SWEEP_FAILURES, SWEEP_RECORD = "failures.json", "multirun.yaml"  # the second is Hydra's
CARD = "README.md"  # in the model's folder
_LOCK = ".lock"
_LENGTH = {"train.max_steps", "train.num_train_epochs"}  # an unfinished run may change its end
_IN_WORDS = {
    "data": "the tokenized rows differ: the data, the template, max_length or the split has changed",
    "model": "the model's weights differ",
    "teacher": "the teacher's weights or settings differ",
    "rewards": "the rewards or their code differ",
    "recipe_code": "your recipe's code differs",
    "plugins": "your plugins, their code or their options differ",
}
# What a run does whose folder holds one already: it goes on with that, takes NAME-2, or moves that to NAME.old-1.
IfTaken = Literal["continue", "go beside", "set aside"]


@dataclass(frozen=True)
class Claim:
    folder: Path
    # The summary, if this very run has finished there already.
    finished: Summary | None = None
    writes: bool = True  # whether this process is the one that writes there
    is_shared: bool = True  # whether all nodes see this one folder
    set_aside: Path | None = None  # where the run that was in the folder is now


def is_run_folder(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and any((folder / name).exists() for name in (SUMMARY, LOGS, _LOCK))


def is_sweep_folder(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (SWEEP_RECORD, SWEEP_FAILURES)) and has_runs(folder)


def has_runs(folder: Path) -> bool:
    return folder.is_dir() and any(map(is_run_folder, folder.iterdir()))


def is_in_use(folder: Path) -> bool:
    """Whether a process is training there. Unlike FileLock, this changes nothing in the folder."""
    try:
        with (folder / _LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def read_record(folder: Path) -> dict[str, Any]:
    """A run's config.yaml, with the keys that its release did not record."""
    record = yaml.safe_load((folder / CONFIG).read_text(encoding="utf-8"))
    version = record["run"]["format_version"]
    if version > FORMAT_VERSION:
        raise UserError(f"{folder} has format version {version}, from a newer Tunewright. Upgrade to open it.")
    migrate_record(record)
    return record


@contextmanager
def reading_record(folder: Path) -> Iterator[None]:
    """Around code that takes config.yaml to have the shape that a run gives it."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, yaml.YAMLError) as error:
        raise UserError(f"{folder / CONFIG} is damaged ({first_line(error)}). Restore it from a copy.") from None


def checkpoint_steps(folder: Path, kind: str = "checkpoint") -> list[int]:
    """The latest first. Those of the kind `BEST` have only weights, so no run continues from one."""
    numbers = (checkpoint.name.partition("-")[2] for checkpoint in (folder / CHECKPOINTS).glob(f"{kind}-*"))
    return sorted(map(int, filter(str.isdecimal, numbers)), reverse=True)


def checkpoint_folder(folder: Path, step: int, kind: str = "checkpoint") -> Path:
    return folder / CHECKPOINTS / f"{kind}-{step}"


def checkpoint_named(path: Path) -> tuple[Path, str] | None:
    """The run and the step, if this is the folder of a run's checkpoint."""
    kind, _, step = path.name.partition("-")
    is_one = kind in ("checkpoint", BEST) and step.isdecimal() and path.parent.name == CHECKPOINTS
    return (path.parent.parent, step) if is_one and is_run_folder(path.parent.parent) else None


def keep_best(folder: Path, steps: Iterable[int | None]) -> None:
    """Remove the weights that were the best at any other step than these."""
    for other in set(checkpoint_steps(folder, BEST)).difference(steps):
        discard(checkpoint_folder(folder, other, BEST))


def read_log(folder: Path) -> list[dict[str, Any]]:
    """metrics.jsonl, but for a line that is still being written."""
    lines = (folder / METRICS).read_bytes().splitlines(keepends=True) if (folder / METRICS).is_file() else []
    return [json.loads(line) for line in lines if line.endswith(b"\n")]


def read_summary(folder: Path) -> Summary | None:
    """The run's summary. If its folder has been moved, the summary names the place where it is now."""
    path = folder / SUMMARY
    if not path.is_file():
        return None
    summary = json.loads(path.read_text(encoding="utf-8"))
    if summary.get("output_dir") not in (None, str(folder.resolve())):
        summary["output_dir"] = str(folder.resolve())
        verdict = summary.get("verdict")
        if verdict:
            verdict["next"] = _aimed_at(folder, verdict["next"])
    return summary


def _aimed_at(folder: Path, command: str) -> str:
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


def write_summary(folder: Path, summary: Summary) -> None:
    write_whole(folder / SUMMARY, to_json(summary, indent=2) + "\n")


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON that any parser reads: NaN and infinity, which the standard lacks, become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(hide_in_tree(value)), indent=indent, default=str)


@contextmanager
def claim(wanted: Path, record: dict[str, Any], if_taken: IfTaken) -> Iterator[Claim]:
    """Hold the folder of the run that `record` describes.

    If the run proves to be a mistake before its first step, all is put back as it was.
    """
    if if_taken != "set aside" or not is_run_folder(wanted):
        with _claim(_unused_variant(wanted) if if_taken == "go beside" else wanted, record) as claimed:
            yield claimed
        return
    with _locked(wanted):
        aside = set_aside(wanted)
    try:
        with _claim(wanted, record) as claimed:
            yield replace(claimed, set_aside=aside)
    except UserError:
        with suppress(OSError):  # the new run has steps, and keeps the folder
            aside.rename(wanted.resolve())
        raise


@contextmanager
def _claim(folder: Path, record: dict[str, Any]) -> Iterator[Claim]:
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    was_empty = _is_free(folder)
    if not was_empty and not failed_at_once(folder):
        _check_same_run(folder, record)
        summary = finished_summary(folder)
        if summary:
            yield Claim(folder, summary)
            return
    with _locked(folder):
        if summary := finished_summary(folder):  # another process finished it since we looked
            yield Claim(folder, summary)
            return
        with explaining_disk_trouble(folder):
            for leftover in folder.glob(f".*{PARTIAL}"):
                remove(leftover)
            write_whole(folder / CONFIG, yaml.safe_dump(hide_in_tree(record), sort_keys=False, allow_unicode=True))
            (folder / LOGS).mkdir(exist_ok=True)
            for outdated in (SUMMARY, REPORT):
                (folder / outdated).unlink(missing_ok=True)
        try:
            yield Claim(folder)
        except UserError:
            if was_empty and not has_steps(folder):
                _clear(folder, made)
            raise


def finished_summary(folder: Path) -> Summary | None:
    with suppress(OSError, ValueError, KeyError, TypeError):  # a summary that is damaged is written again
        summary = read_summary(folder)
        if summary and summary["status"] == "finished" and (folder / MODEL).is_dir():
            return summary
    return None


def has_steps(folder: Path) -> bool:
    logged = (folder / METRICS).read_text(encoding="utf-8") if (folder / METRICS).is_file() else ""
    return '"loss"' in logged or (folder / MODEL).exists() or any((folder / CHECKPOINTS).glob("checkpoint-*"))


def failed_at_once(folder: Path) -> bool:
    """Such a folder holds nothing to lose, so the corrected command may have it."""
    try:
        return (
            is_run_folder(folder) and (read_summary(folder) or {}).get("status") == "failed" and not has_steps(folder)
        )
    except (OSError, ValueError, AttributeError):
        return False


def _is_free(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and all(map(_is_a_start, folder.iterdir())))


def _is_a_start(entry: Path) -> bool:
    """What a run leaves that is killed before it has its config."""
    return entry.name == _LOCK or entry.match(f".{CONFIG}.*{PARTIAL}")


def _unused_variant(wanted: Path) -> Path:
    wanted = wanted if wanted.name not in ("", "..") else wanted.resolve()
    numbered = (wanted.with_name(f"{wanted.name}-{number}") for number in itertools.count(2))
    return next(folder for folder in itertools.chain([wanted], numbered) if _is_free(folder))


def _check_same_run(folder: Path, record: dict[str, Any]) -> None:
    way_out = "Name another output_dir=, or add fresh=true to move that run aside."
    try:
        old, new = read_record(folder)["run"], json.loads(to_json(record["run"]))
        if old["fingerprint"] == new["fingerprint"]:
            return
        before, now = flat(old["result"]), flat(new["result"])
        changed = [key for key in before | now if before.get(key) != now.get(key)]
        reached = max(checkpoint_steps(folder), default=0)
        if changed and set(changed) <= _LENGTH and new["steps"] >= reached and not finished_summary(folder):
            return
    except (OSError, KeyError, TypeError, ValueError, AttributeError, yaml.YAMLError):
        raise UserError(f"{folder} exists and is not a run's folder. Name another output_dir=.") from None
    shown = "".join(
        f"\n  {_IN_WORDS.get(key) or f'{key} was {before.get(key)}, and is {now.get(key)}'}" for key in changed
    )
    finished = "finished " * bool(finished_summary(folder))
    if reached or finished:
        way_out = _ways_on(folder, is_finished=bool(finished))
    raise UserError(
        f"{folder} holds a {finished}run with other data or settings:{shown or ' a secret differs.'}\n{way_out}"
    )


def _ways_on(folder: Path, *, is_finished: bool) -> str:
    resumed, as_model = (shlex.quote(f"{key}={folder}") for key in ("resume", "model.name"))
    first = "" if is_finished else f"finish it on its own data and settings with {resumed}, then "
    return (
        f"To keep what it has learnt, {first}train on from its result: give {as_model}, and leave out resume= and "
        "output_dir=.\nTo start over, add fresh=true. That keeps this run too."
    )


def flat(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted keys."""
    leaves: dict[str, Any] = {}
    for key, value in tree.items():
        leaves |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return leaves


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        with usual_umask():  # other runs lie there too
            folder.resolve().parent.mkdir(parents=True, exist_ok=True)
        folder.resolve().mkdir(exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UserError(f"another process is training in {folder}. Wait for it, or name another output_dir=.") from None
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}. Name another output_dir=.") from None
    try:
        yield
    finally:
        lock.release()


def _clear(folder: Path, made: list[Path]) -> None:
    for entry in folder.iterdir():
        remove(entry)
    for path in made:
        with suppress(OSError):  # another run may be using a parent by now
            path.rmdir()


def remove(entry: Path) -> None:
    if entry.is_dir():
        shutil.rmtree(entry, ignore_errors=True)
    else:
        entry.unlink()
