"""`checkpoint=`: which of a run's weights a command takes, be the run finished, stopped or still training."""

from __future__ import annotations

import atexit
import json
import os
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from recipes.core.errors import UserError, first_line
from recipes.core.run import Summary
from recipes.run_folder.curve import read_curve
from recipes.run_folder.folder import (
    AUDIT,
    BEST,
    CHECKPOINTS,
    MODEL,
    OPTIMIZER,
    SEAL,
    checkpoint_folder,
    checkpoint_steps,
    is_in_use,
    keep_best,
    read_log,
    remove,
)
from recipes.run_folder.metric_names import scores_at

_OF_THE_OPTIMIZER = (OPTIMIZER, "global_step*")  # the second is DeepSpeed's


def saved_weights(folder: Path, finished: Summary | None) -> dict[int, Path]:
    """By step. Where a step has several folders, the one that is most like `model/`."""
    found = {
        step: checkpoint_folder(folder, step, kind)
        for kind in ("checkpoint", BEST)
        for step in checkpoint_steps(folder, kind)
    }
    return dict(sorted((found | ({_model_step(finished): folder / MODEL} if finished else {})).items()))


def choose_step(folder: Path, finished: Summary | None, asked: str) -> int:
    saved = saved_weights(folder, finished)
    if not saved:
        raise UserError(f"the run in {folder} has saved no weights yet. It does so every checkpoint_minutes.")
    if asked.lower() == "last":
        return max(saved)
    if asked.lower() == BEST and finished:
        return step if (step := finished.get("best_step")) in saved else _model_step(finished)
    if asked.lower() == BEST:
        return read_curve(folder).best(among=saved) or max(saved)
    if asked.isdecimal() and len(asked) < 19 and int(asked) in saved:
        return int(asked)
    raise UserError(
        f"checkpoint={asked}: expected best, last, or a step that {folder} has: {', '.join(map(str, saved))}."
    )


def summary_at(folder: Path, finished: Summary | None, step: int, weights: Path) -> Summary:
    """As if the run had ended there. Only the figures that were logged at that step are known."""
    try:
        log, is_old = read_log(folder), json.loads((weights / SEAL).read_bytes()).get("keeps_towers", True)
        of_run = finished or {"data": _counts(folder), "quantized_experts": not is_old}
        scores = {"eval_before": scores_at(log, 0), "eval_after": scores_at(log, step)}
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{weights} cannot be used: {first_line(error)}. Name another checkpoint=.") from None
    return of_run | scores | {"steps": step, "model_step": step, "drift": None, "verdict": None}


def held(folder: Path, weights: Path) -> Path:
    """A run that is training removes its older checkpoints. Hard links keep one until this command ends."""
    release_held(folder)
    if is_in_use(folder):
        with suppress(OSError):  # someone else's run may be read-only
            links = tempfile.mkdtemp(prefix=f".{weights.name}.", suffix=f".{os.getpid()}{_held_here()}", dir=folder)
            atexit.register(shutil.rmtree, links, ignore_errors=True)
            only_the_model = shutil.ignore_patterns("*.pt", "*.pth", "global_step*")
            return Path(shutil.copytree(weights, links, True, only_the_model, os.link, dirs_exist_ok=True))
    return weights


def tidy_checkpoints(folder: Path, finished: Summary, *, keeps_optimizer: bool) -> None:
    """Remove what a finished run no longer needs: all kept points but the best, and the state to continue from."""
    keep_best(folder, [finished.get("best_step")])
    release_held(folder)
    if keeps_optimizer:
        return
    for pattern in _OF_THE_OPTIMIZER:
        for path in (folder / CHECKPOINTS).glob(f"checkpoint-*/{pattern}"):
            remove(path)


def release_held(folder: Path) -> None:
    """What commands held that were killed."""
    for links in folder.glob(f".*{_held_here()}"):
        if (process := links.name.split(".")[-2]).isdecimal() and not psutil.pid_exists(int(process)):
            shutil.rmtree(links, ignore_errors=True)


def _held_here() -> str:
    return f".held-on-{socket.gethostname().partition('.')[0]}"


def _counts(folder: Path) -> dict[str, Any]:
    counts = json.loads((folder / AUDIT).read_bytes())["counts"]
    return counts | {"rows_kept": counts["rows_read"] - sum(counts["dropped"].values())}


def _model_step(finished: Summary) -> int:
    return finished.get("model_step") or finished["steps"]
